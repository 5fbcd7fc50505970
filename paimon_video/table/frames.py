"""The frame index: all that one scan of a snapshot leaves in memory."""

import pickle
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pypaimon.multimodal.blob_read import fetch_blob_bodies
from pypaimon.schema.data_types import is_array_blob_type, is_blob_file_type, is_map_blob_type

from paimon_video.errors import DataError
from paimon_video.process import ProcessLocal
from paimon_video.table.cells import VideoCells, VideoCellsBuilder
from paimon_video.table.episodes import Int64s, find_sequences
from paimon_video.table.files import Files
from paimon_video.table.location import storage_errors
from paimon_video.table.query import Query
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.values import Values


class FrameIndex:
    """The rows of a query, addressed by their position in (group key, order key) order."""

    def __init__(
        self,
        query: Query,
        columns: Sequence[str],
        group_key: str,
        order_key: str,
        *,
        split_at_gaps: bool,
        max_open_files: int,
    ) -> None:
        self.name = query.name
        self.group_key, self.order_key = keys = group_key, order_key
        scan = PinnedScan(query, [*keys, *columns])
        if masked := sorted(scan.masked_columns.intersection(keys)):
            raise DataError(
                f"The catalog masks {masked} of {self.name}, so its rows cannot be put in order."
            )
        self.snapshot_id, self.snapshot_token = scan.snapshot_id, scan.snapshot_token
        self.schema = scan.schema
        self.files = ProcessLocal(partial(Files, pickle.dumps(scan.table.file_io), max_open_files))
        self._paimon_types = {field.name: field.type for field in scan.table.fields}

        videos = {
            name: VideoCellsBuilder(f"The column {name!r} of {self.name}")
            for name in columns
            if name in query.video_columns
        }
        key_batches = []

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in scan.batches():
                key_batches.append(batch.select(keys))
                for name, builder in videos.items():
                    builder.add(batch.column(name))
                yield batch

        self._values = Values(scan, [name for name in columns if name not in videos], batches())
        if not key_batches:
            reason = "is empty" if query.predicate is None else "has no row that passes the filter"
            raise DataError(f"The table {self.name} {reason}, so there is nothing to read.")
        self.sequences = find_sequences(
            pa.Table.from_batches(key_batches), self.name, split_at_gaps
        )
        self.cells: dict[str, VideoCells] = {name: b.build() for name, b in videos.items()}
        key_batches.clear()
        pa.default_memory_pool().release_unused()

    def take(self, column: str, positions: Int64s) -> pa.Array:
        return self._values.take(column, self.sequences.rows(positions))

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
        return self.cells[column].lookup(self.sequences.rows(positions))

    def describe(self, column: str, position: int) -> str:
        group, order = self.sequences.identify(position)
        return (
            f"table {self.name}, column {column!r}, "
            f"{self.group_key} {group!r}, {self.order_key} {order}"
        )
