"""Keep a snapshot readable for as long as a job needs it."""

import contextlib

from pypaimon.multimodal.query import ScanQuery

from paimon_video.errors import ArgumentError, DataError
from paimon_video.lerobot import metadata
from paimon_video.storage.errors import storage_errors
from paimon_video.table import tags
from paimon_video.table.location import Options
from paimon_video.table.query import Query, Source
from paimon_video.table.snapshot import snapshot_of


def pin(source: Source, tag: str, *, options: Options = None) -> ScanQuery:
    """Tag a snapshot unless the tag exists, and return the query at that tag.

    Expiry leaves a tag's files alone, and a job that restarts finds the same rows. All ranks may
    call this at once. The companion tables of a LeRobot table get the tag too.

    Args:
        source: a location, a pypaimon table, or a `table.scan()` query.
        tag: a name without slashes.
        options: the catalog's options, if `source` is a location.

    Returns:
        pypaimon's query. Its `where`, `select` and `limit` change it in place, so call `pin` once
        for each split.

    Raises:
        ValueError: the table is empty.
        OSError: the tag cannot be written.

    Example:
        >>> train = pv.pin(table, "run").where("episode_index != 0")
        >>> validation = pv.pin(table, "run").where("episode_index = 0")
        >>> len(train.to_list()), len(validation.to_list())
        (60, 60)
    """
    if not isinstance(tag, str) or not tag.strip() or set(tag) & set("/\\\0"):
        raise ArgumentError(f"A tag is a name without slashes, not {tag!r}.")
    query = Query.of(source, options)
    table = query.table
    with storage_errors(f"Cannot tag {query.name}"):
        if tags.tagged(table, tag) is not None:
            with contextlib.suppress(OSError):  # Reading a tag needs no right to write.
                _tag_companions(query, tag)
            return query.scan(tag)
        if (snapshot := snapshot_of(table)) is None:
            raise DataError(f"The table {query.name} is empty, so there is nothing to tag.")
        companions = metadata.Companions(table, snapshot)
        for other in filter(None, map(companions.table, metadata.PARTS)):
            old = tags.tagged(other, tag)  # The frames' tag of that name may have been deleted.
            if old is not None and old.id != companions.snapshot(other).id:
                other.delete_tag(tag)
        tags.create(table, tag, snapshot)
        _tag_companions(query, tag)
        return query.scan(tag)


def _tag_companions(query: Query, tag: str) -> None:
    """They follow the frames' tag, whoever has won the race to create that."""
    companions = metadata.Companions(query.table, tags.tagged(query.table, tag))
    for other in filter(None, map(companions.table, metadata.PARTS)):
        if tags.tagged(other, tag) is None:
            tags.create(other, tag, companions.snapshot(other))
