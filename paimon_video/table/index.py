"""The frame index: all that one scan of a snapshot leaves in memory."""

import functools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pypaimon.schema.data_types import is_blob_file_type

from paimon_video.arrays import Int64s
from paimon_video.errors import DataError, EmptyError
from paimon_video.runtime.local import ProcessLocal
from paimon_video.runtime.parallel import in_threads
from paimon_video.storage.encoded import NULL, Encoded, Located, VideoCells
from paimon_video.storage.files import Files
from paimon_video.storage.paths import is_local
from paimon_video.table.cells import FrameColumn, Runs
from paimon_video.table.expand import Count, Expansion
from paimon_video.table.query import SHARED_QUERY
from paimon_video.table.selection import Selection
from paimon_video.table.sequences import Gaps, SequencesBuilder
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.stored import StoredColumn, descriptor_in
from paimon_video.table.values import Values

Columns = dict[str, FrameColumn | StoredColumn]


class FrameIndex:
    """The rows of a query, addressed by their position in (group key, order key) order.

    Args:
        count: gives the number of frames in whole videos, for `expand`.
    """

    def __init__(
        self,
        selection: Selection,
        scan: PinnedScan,
        gaps: Gaps,
        files: ProcessLocal[Files],
        count: Count,
    ) -> None:
        self.selection = selection
        self.name = selection.query.name
        self.group_key, self.order_key = selection.group_key, selection.order_key
        self._scan, self._gaps, self._files = scan, gaps, files
        if masked := sorted(scan.masked_columns & {self.group_key, self.order_key}):
            raise DataError(
                f"The catalog masks {masked} of {self.name}, so its rows cannot be put in order."
            )
        self.snapshot_id, self.snapshot = scan.snapshot_id, scan.snapshot
        self.schema = scan.schema
        self._counts: dict[tuple[object, ...], Any] = {}
        self._read_scan(count)

    def _read_scan(self, count: Count) -> None:
        def remembered(videos: Sequence[Encoded]) -> list[Any]:
            new = [video for video in videos if video.key not in self._counts]
            self._counts.update(zip((video.key for video in new), count(new), strict=True))
            return [self._counts[video.key] for video in videos]

        selection = self.selection
        expansion = selection.expand and Expansion(selection, remembered)
        columns = {
            name: self._column(name) for name in selection.scanned if selection.is_media(name)
        }
        runs = {name: Runs() for name in selection.decodes}
        sequences = SequencesBuilder(self.name, self.group_key, self.order_key)

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._scan.batches():
                groups, orders, located = (expansion.add if expansion else self._add)(
                    batch, columns
                )
                sequences.add(groups, orders)
                for name, each in runs.items():
                    each.add(*located[name])
                yield batch

        plain = [self.schema.field(name) for name in selection.loaded if name not in runs]
        self._values = Values(pa.schema(plain), batches())
        self.left_out = expansion.left_out if expansion else []
        if not sequences.rows:
            filtered = selection.query.predicate is not None or selection.query.limit is not None
            reason = "has no row that passes the filter" if filtered else "is empty"
            reason = "has no readable video" if self.left_out else reason
            hint = f" {SHARED_QUERY}" if selection.query.has_joined_filters else ""
            error = EmptyError(
                f"The table {self.name} {reason}, so there is nothing to read.{hint}"
            )
            error.left_out = self.left_out
            raise error
        self.sequences = sequences.build(self._gaps)
        self.cells: dict[str, VideoCells] = {
            name: each.cells(columns[name].sources) for name, each in runs.items()
        }
        self.images = {name for name in runs if columns[name].holds == "images"}
        sources = (source for name in runs for source in columns[name].sources)
        self.is_remote = not all(is_local(source.uri) for source in sources)
        self._record_ends = expansion.ends() if expansion else None
        spills = [owner.spill for owner in (self._values, *columns.values())]  # type: ignore[attr-defined]
        self._spills = [spill for spill in spills if spill is not None]
        pa.default_memory_pool().release_unused()

    def _column(self, name: str) -> FrameColumn | StoredColumn:
        selection, where = self.selection, f"The column {name!r} of {self.name}"
        checked = functools.lru_cache(64)(partial(selection.paths.checked, where=where))
        if name in selection.query.video_columns:
            return FrameColumn(where, checked)
        return StoredColumn(where, selection.holds(name), checked, self._files.get().read)

    def _add(
        self, batch: pa.RecordBatch, columns: Columns
    ) -> tuple[pa.Array, pa.Array, dict[str, Located]]:
        located = {}
        for name, column in columns.items():
            located[name] = ids, _ = column.locate(batch.column(name))
            if column.holds == "videos":
                frames = batch.column(self.selection.decodes[name].frame_column or self.order_key)
                if pa.types.is_integer(frames.type):  # If not, the order key is refused.
                    is_null = frames.is_null().to_numpy(zero_copy_only=False)
                    numbers = frames.fill_null(0).cast(pa.int64()).to_numpy()
                    located[name] = np.where(is_null, NULL, ids), numbers
        return batch.column(self.group_key), batch.column(self.order_key), located

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if any(spill.is_lost for spill in self._spills):
            self._read_scan(lambda videos: [])  # Every count is remembered.

    def value_rows(self, positions: Int64s) -> Int64s:
        """Return the rows of the scan that hold the values at `positions`."""
        rows = self.sequences.rows(positions)
        return rows if self._record_ends is None else self._record_ends.searchsorted(rows, "right")

    def take(self, column: str, positions: Int64s) -> pa.Array:
        return self._values.take(column, self.value_rows(positions))

    def dense(self, column: str) -> NDArray[Any] | None:
        """Return all of a numeric column by `value_rows`, if it is one array in memory."""
        return self._values.dense(column)

    def to_list(self, column: str, positions: Int64s, blob_parallelism: int) -> list[Any]:
        """Return fresh Python values, with the bodies of BLOBs fetched."""
        values: list[Any] = self.take(column, positions).to_pylist()
        if not is_blob_file_type(self._scan.table.field_dict[column].type):
            return values
        files, where = self._files.get(), f"The column {column!r} of {self.name}"

        def fetched(value: Any) -> Any:
            if isinstance(value, list):
                return [fetched(item) for item in value]
            if isinstance(value, tuple):  # An entry of a map.
                return value[0], fetched(value[1])
            if value is None or (found := descriptor_in(value)) is None:
                return value
            uri = self.selection.paths.checked(found.uri, where)
            length = found.length if found.length >= 0 else files.size(uri) - found.offset
            return files.read(uri, found.offset, length) if length else b""

        if is_local(self._scan.table.table_path):
            return [fetched(value) for value in values]
        return in_threads(fetched, values, blob_parallelism)

    def locate(self, column: str, positions: Int64s) -> Located:
        """Return the video id and the frame number of each row."""
        return self.cells[column].lookup(self.sequences.rows(positions))

    def describe(self, column: str, position: int) -> str:
        group, order = self.sequences.identify(position)
        return (
            f"table {self.name}, column {column!r}, "
            f"{self.group_key} {group!r}, {self.order_key} {order}"
        )
