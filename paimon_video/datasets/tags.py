"""Keep a snapshot readable for as long as a job needs it."""

from pypaimon.multimodal.query import ScanQuery

from paimon_video.errors import ArgumentError, DataError
from paimon_video.lerobot import metadata
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import Options
from paimon_video.table.query import Query, Source
from paimon_video.table.snapshot import snapshot_of


def pin(source: Source, tag: str, *, options: Options = None) -> ScanQuery:
    """Return the query at `tag`, which is first put on its snapshot unless it exists.

    Expiry leaves a tag's files alone, and a job that restarts finds the same rows. The companion
    tables of a LeRobot table get the tag too.
    """
    if not isinstance(tag, str) or not tag.strip() or set(tag) & set("/\\\0"):
        raise ArgumentError(f"A tag is a name without slashes, not {tag!r}.")
    query = Query.of(source, options)
    table = query.table
    with storage_errors(f"Cannot tag {query.name}"):
        if table.tag_manager().get(tag) is None:
            if (snapshot := snapshot_of(table)) is None:
                raise DataError(f"The table {query.name} is empty, so there is nothing to tag.")
            tagged = [(table, snapshot)]
            companions = metadata.Companions(table, snapshot)
            for other in filter(None, map(companions.table, metadata.PARTS)):
                if other.tag_manager().get(tag):  # Left by a call that was cut off.
                    other.delete_tag(tag)
                tagged.append((other, companions.snapshot(other)))
            catalog = table.catalog_environment.catalog_loader.load()
            for each, at in reversed(tagged):  # The frames last: their tag says that all are there.
                catalog.create_tag(each.identifier, tag, snapshot_id=at.id)
        return query.scan(tag)
