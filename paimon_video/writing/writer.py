"""Append episodes to a table in one commit."""

import functools
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pypaimon.multimodal.connection import MultimodalConnection
from pypaimon.multimodal.table import MultimodalTable
from pypaimon.schema.data_types import PyarrowFieldParser

from paimon_video import checks
from paimon_video.errors import ArgumentError, DataError
from paimon_video.runtime.progress import with_progress
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import Location, Options, find_table, resolve
from paimon_video.table.query import Query
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY
from paimon_video.table.snapshot import PinnedScan
from paimon_video.writing.commit import Part, commit_staged, latest_snapshot, lost_race, stage
from paimon_video.writing.files import VideoFile
from paimon_video.writing.rows import keeps_values
from paimon_video.writing.spread import Spread, shares

EPISODE, FRAME = GROUP_KEY, ORDER_KEY

_MOST_BYTES_A_SHARE = 1 << 30

logger = logging.getLogger("paimon_video")


@dataclass(frozen=True)
class CheckedEpisode:
    """Rows that are ready to write. Row `n` shows frame `first_frame + n` of each video."""

    name: str  # How an error refers to it.
    rows: pa.Table
    videos: Mapping[str, VideoFile]
    first_frame: int = 0

    @property
    def columns(self) -> list[str]:
        return [*self.rows.column_names, *self.videos]


def without_keys(rows: pa.Table, name: str) -> pa.Table:
    """Drop a `frame_index` that counts from 0, as ours will, and refuse other keys."""
    if FRAME in rows.column_names and rows[FRAME].to_pylist() == list(range(rows.num_rows)):
        rows = rows.drop_columns(FRAME)
    if taken := sorted({EPISODE, FRAME}.intersection(rows.column_names)):
        raise ArgumentError(
            f"In {name}, rename or drop the columns {taken}: the import fills them."
        )
    return rows


class Destination:
    """A table to write to, which need not exist yet."""

    def __init__(self, location: Location, options: Options) -> None:
        self._catalog, self._name = resolve(location, options)

    def append(
        self, episodes: Iterable[CheckedEpisode], progress: bool, ray: bool = False
    ) -> MultimodalTable:
        """Write all of `episodes`, or leave the table as it was.

        A list is checked whole before anything is written. An iterator is taken one by one.
        """
        rest = iter(episodes)
        known = list(rest if isinstance(episodes, list) else itertools.islice(rest, 1))
        if not known:
            raise ArgumentError("There is nothing to import.")
        first, table = known[0], find_table(self._catalog, self._name)
        is_new = table is None
        for episode in known:
            _check_alike(episode, first)
        schema = _new_schema(known) if table is None else _fitting_schema(table, first)
        conformed = itertools.chain(
            [_conform(episode, first, schema) for episode in known],
            (_conform(episode, first, schema) for episode in rest),
        )
        total = len(known) if isinstance(episodes, list) else None
        try:
            table = table or create_table(self._catalog, self._name, schema, list(first.videos))
            shown = with_progress(conformed, progress and not ray and "Writing", total)
            _write(table, schema, shown, Spread(ray, progress))
        except BaseException:
            if is_new and table is not None and latest_snapshot(table) is None:
                self._catalog.drop_table(self._name, ignore_if_not_exists=True)
            raise
        return table


def create_table(
    catalog: Any, name: str, schema: pa.Schema, videos: Sequence[str], options: Options = None
) -> MultimodalTable:
    settings = {**(options or {}), **({"video-frame-field": ",".join(videos)} if videos else {})}
    with storage_errors(f"Cannot create {name}"):
        return MultimodalConnection(catalog).create_table(name, schema=schema, options=settings)


def _check_alike(episode: CheckedEpisode, first: CheckedEpisode) -> None:
    if different := {*episode.videos} ^ {*first.videos} or {*episode.columns} ^ {*first.columns}:
        raise ArgumentError(
            f"{episode.name} and {first.name} must have the same columns, "
            f"but only one of them has {sorted(different)}."
        )


def _new_schema(episodes: Sequence[CheckedEpisode]) -> pa.Schema:
    try:
        given = pa.unify_schemas([e.rows.schema for e in episodes], promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The episodes' columns have types that do not agree: {error}") from error
    for field in given:
        try:
            PyarrowFieldParser.to_paimon_type(field.type, True)
        except Exception as error:
            raise DataError(
                f"Paimon cannot store the column {field.name!r} of type {field.type}. "
                "Cast it, or if it has no value yet, put an item that has one first."
            ) from error
    keys = [(EPISODE, pa.int64()), (FRAME, pa.int64())]
    videos = [(name, pa.large_binary()) for name in episodes[0].videos]
    return pa.schema([*keys, *((field.name, field.type) for field in given), *videos])


def _fitting_schema(table: MultimodalTable, episode: CheckedEpisode) -> pa.Schema:
    query = Query.of(table)
    schema = query.schema
    given = [EPISODE, FRAME, *episode.columns]
    checks.known_columns(given, schema.names, "The import", f"the table {query.name}")
    if set(episode.videos) != query.video_columns:
        raise ArgumentError(
            f"The table {query.name} has the video columns {sorted(query.video_columns)}, "
            f"but the import gives {sorted(episode.videos)}."
        )
    if not pa.types.is_integer(schema.field(EPISODE).type):
        raise DataError(f"Cannot number new episodes: {EPISODE} of {query.name} is no integer.")
    if absent := [name for name in schema.names if name not in given]:
        logger.warning("The columns %s of %s are NULL in the imported rows.", absent, query.name)
    return schema


def _conform(episode: CheckedEpisode, first: CheckedEpisode, schema: pa.Schema) -> CheckedEpisode:
    _check_alike(episode, first)
    columns = {}
    for name in episode.rows.column_names:
        values, kind = episode.rows[name], schema.field(name).type
        values = pa.nulls(len(values), kind) if values.null_count == len(values) else values
        try:
            if not keeps_values(values.type, kind):
                raise pa.ArrowInvalid("converting it would change its values")
            columns[name] = values.cast(kind)
        except pa.ArrowException as error:
            raise DataError(
                f"The column {name!r} of {episode.name} is {values.type}, which does not fit "
                f"the table's {kind}: {error}"
            ) from error
    return replace(episode, rows=pa.table(columns))


def _write(
    table: MultimodalTable, schema: pa.Schema, episodes: Iterable[CheckedEpisode], spread: Spread
) -> None:
    with storage_errors(f"Cannot import into {table.name}"):
        base, first_number = latest_snapshot(table), next_episode(table)

    def check_numbers() -> None:
        if latest_snapshot(table) != base and next_episode(table) != first_number:
            raise lost_race(table)

    write = functools.partial(_stage, table.raw_table, schema)
    numbered: Any = enumerate(episodes, first_number)
    if spread.on_ray:
        numbered = list(numbered)
        files = [{file.path: file.size for file in e.videos.values()} for _, e in numbered]
        # A video is stored once only within one writer.
        tied = [False, *(bool(a.keys() & b.keys()) for a, b in itertools.pairwise(files))]
        runs = shares([sum(each.values()) for each in files], _MOST_BYTES_A_SHARE, tied)
        staged = spread(write, [numbered[run.start : run.stop] for run in runs], "Writing")
    else:
        staged = [write(numbered)]
    commit_staged(table, [message for messages in staged for message in messages], check_numbers)


def _stage(
    table: Any, schema: pa.Schema, numbered: Iterable[tuple[int, CheckedEpisode]]
) -> list[Any]:
    return stage(table, (Part(_arrow_rows(schema, n, e), e.videos.values()) for n, e in numbered))


def _arrow_rows(schema: pa.Schema, number: int, episode: CheckedEpisode) -> pa.Table:
    rows, count = episode.rows, episode.rows.num_rows
    frames = range(episode.first_frame, episode.first_frame + count)
    values = {
        EPISODE: np.full(count, number),
        FRAME: np.arange(count),
        **{name: file.cells(frames) for name, file in episode.videos.items()},
    }
    arrays = [
        rows[field.name]
        if field.name in rows.column_names
        else pa.array(values.get(field.name, [None] * count), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema).combine_chunks()


def next_episode(table: MultimodalTable) -> int:
    batches = PinnedScan(Query.of(table), [EPISODE]).batches()
    highest = (pc.max(batch.column(0)).as_py() for batch in batches)
    return max((int(number) + 1 for number in highest if number is not None), default=0)
