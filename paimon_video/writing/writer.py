"""Append episodes to a table in one commit."""

import functools
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pypaimon.multimodal.table import MultimodalTable

from paimon_video import checks
from paimon_video.errors import ArgumentError
from paimon_video.runtime.progress import with_progress
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import Location, Options, find_table, resolve
from paimon_video.table.query import Query
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY
from paimon_video.table.snapshot import PinnedScan
from paimon_video.writing import fitting
from paimon_video.writing.commit import Part, commit_staged, latest_snapshot, lost_race, stage
from paimon_video.writing.destination import create_table, drop_if_unused
from paimon_video.writing.fitting import CheckedEpisode
from paimon_video.writing.spread import Spread, shares

EPISODE, FRAME = GROUP_KEY, ORDER_KEY

_MOST_BYTES_A_SHARE = 1 << 30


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

    def __init__(
        self, location: Location, options: Options, ragged: str | Iterable[str] = ()
    ) -> None:
        self._catalog, self._name = resolve(location, options)
        self._ragged: Collection[str] = checks.names(ragged, "ragged")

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
        for episode in known:
            fitting.check_alike(episode, first)
        query = None if table is None else Query.of(table)
        schema = fitting.fitting_schema(query, first) if query else fitting.new_schema(known)
        shapes = fitting.Shapes(query, schema, self._ragged)

        def conformed(episode: CheckedEpisode) -> CheckedEpisode:
            return shapes.checked(fitting.conformed(episode, first, schema))

        ready = itertools.chain(list(map(conformed, known)), map(conformed, rest))
        total = len(known) if isinstance(episodes, list) else None
        table = table or create_table(self._catalog, self._name, schema, list(first.videos))
        try:
            shown = with_progress(ready, progress and not ray and "Writing", total)
            _write(table, schema, shown, Spread(ray, progress))
        except BaseException:
            if query is None:
                drop_if_unused(table)
            raise
        return table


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
