"""The frame index: all that one scan of a snapshot leaves in memory."""

import pickle
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pypaimon.multimodal.blob_read import fetch_blob_bodies
from pypaimon.schema.data_types import is_array_blob_type, is_blob_file_type, is_map_blob_type

from paimon_video.errors import DataError
from paimon_video.process import ProcessLocal
from paimon_video.table.cells import Int64s, VideoCells, VideoCellsBuilder
from paimon_video.table.episodes import SequencesBuilder
from paimon_video.table.expand import Expansion
from paimon_video.table.files import Files
from paimon_video.table.images import ImageCellsBuilder
from paimon_video.table.location import storage_errors
from paimon_video.table.selection import Selection
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.values import Values, is_array


class FrameIndex:
    """The rows of a query, addressed by their position in (group key, order key) order."""

    def __init__(self, selection: Selection, *, split_at_gaps: bool, max_open_files: int) -> None:
        self.selection = selection
        self.name = selection.query.name
        self.group_key, self.order_key = selection.group_key, selection.order_key
        self._split_at_gaps = split_at_gaps
        self._scan = scan = PinnedScan(selection.query, selection.scanned)
        if masked := sorted(scan.masked_columns & {self.group_key, self.order_key}):
            raise DataError(
                f"The catalog masks {masked} of {self.name}, so its rows cannot be put in order."
            )
        self.snapshot_id, self.snapshot = scan.snapshot_id, scan.snapshot
        self.schema = scan.schema
        self.files = ProcessLocal(partial(Files, pickle.dumps(scan.table.file_io), max_open_files))
        self._paimon_types = {field.name: field.type for field in scan.table.fields}
        self._load()

    def _load(self) -> None:
        selection, keys = self.selection, [self.group_key, self.order_key]
        expansion = None
        if selection.expand is not None:
            expansion = Expansion(self.name, selection.expand, self.group_key)
        builders = {name: self._builder(name) for name in selection.decodes}
        self._expanded = {name for name in builders if is_array(self.schema.field(name).type)}
        sequences = SequencesBuilder(self.name, *keys)

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._scan.batches():
                sequences.add(*(expansion.keys(batch) if expansion else batch.select(keys).columns))
                for name, builder in builders.items():
                    expands = expansion if name in self._expanded else None
                    builder.add(expands.elements(batch, name) if expands else batch.column(name))
                yield batch

        plain = [self.schema.field(name) for name in selection.loaded if name not in builders]
        self._values = Values(pa.schema(plain), batches())
        if not sequences.rows:
            filtered = selection.query.predicate is not None or selection.query.limit is not None
            reason = "has no row that passes the filter" if filtered else "is empty"
            raise DataError(f"The table {self.name} {reason}, so there is nothing to read.")
        self.sequences = sequences.build(self._split_at_gaps)
        self.cells: dict[str, VideoCells] = {name: b.build() for name, b in builders.items()}
        self._record_ends = expansion.ends() if expansion else None
        spills = [getattr(owner, "spill", None) for owner in (self._values, *builders.values())]
        self._spills = [spill for spill in spills if spill is not None]
        pa.default_memory_pool().release_unused()

    def _builder(self, column: str) -> VideoCellsBuilder | ImageCellsBuilder:
        where = f"The column {column!r} of {self.name}"
        if column in self.selection.query.video_columns:
            return VideoCellsBuilder(where)
        return ImageCellsBuilder(where, is_blob_file_type(self._paimon_types[column]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if any(spill.is_lost for spill in self._spills):
            self._load()

    def _rows(self, column: str, positions: Int64s) -> Int64s:
        rows = self.sequences.rows(positions)
        if self._record_ends is None or column in self._expanded:
            return rows
        return np.searchsorted(self._record_ends, rows, side="right")

    def take(self, column: str, positions: Int64s) -> pa.Array:
        return self._values.take(column, self._rows(column, positions))

    def to_list(self, column: str, positions: Int64s, blob_parallelism: int) -> list[Any]:
        """Return fresh Python values, with the bodies of BLOBs fetched."""
        values: list[Any] = self.take(column, positions).to_pylist()
        kind = self._paimon_types[column]
        if not is_blob_file_type(kind):
            return values
        with storage_errors(f"Cannot read the column {column!r} of {self.name}"):
            bodies = fetch_blob_bodies(
                self.files.get().file_io,
                {column: values},
                [column],
                blob_parallelism,
                [column] if is_map_blob_type(kind) else (),
                [column] if is_array_blob_type(kind) else (),
            )
        return list(bodies[column])

    def locate(self, column: str, positions: Int64s) -> tuple[Int64s, Int64s]:
        """Return the video id and the frame number that each row's descriptor holds."""
        return self.cells[column].lookup(self._rows(column, positions))

    def describe(self, column: str, position: int) -> str:
        group, order = self.sequences.identify(position)
        return (
            f"table {self.name}, column {column!r}, "
            f"{self.group_key} {group!r}, {self.order_key} {order}"
        )
