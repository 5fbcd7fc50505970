"""The ordinary columns of a scan: in memory, or memory-mapped when they are large."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paimon_video.storage.errors import storage_errors
from paimon_video.storage.spill import DOING, Spill

_MAX_BYTES_IN_MEMORY = 256 << 20


class Values:
    """Keeps the columns of `schema` from `batches`, in their order."""

    def __init__(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        self._schema = schema
        self.spill: Spill | None = None
        self._fill(batches)

    def take(self, column: str, rows: NDArray[np.int64]) -> pa.Array:
        if len(self._batches) == 1:
            return self._batches[0].column(column).take(rows)
        # Arrow's own take would first copy all the batches into one.
        owners = np.searchsorted(self._firsts, rows, side="right") - 1
        parts = [
            self._batches[owner].column(column).take(rows[owners == owner] - self._firsts[owner])
            for owner in np.unique(owners)
        ]
        return pa.concat_arrays(parts).take(np.argsort(np.argsort(owners, kind="stable")))

    def dense(self, column: str) -> NDArray[Any] | None:
        """Return a whole column as a view, which is many times faster to index than Arrow's."""
        if column not in self._dense:
            is_whole = len(self._batches) == 1 and is_numeric(self._schema.field(column).type)
            found = to_numpy(self._batches[0].column(column), writable=False) if is_whole else None
            self._dense[column] = found
        return self._dense[column]

    def _fill(self, batches: Iterable[pa.RecordBatch]) -> None:
        selected = (self._conform(batch) for batch in batches)
        held, size = [], 0
        for batch in selected:
            held.append(batch)
            size += batch.nbytes
            if size > _MAX_BYTES_IN_MEMORY:
                self._spill(held, selected)
                return
        self._use(pa.Table.from_batches(held, self._schema).combine_chunks().to_batches())

    def _conform(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        arrays = [batch.column(field.name).cast(field.type) for field in self._schema]
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)

    def _spill(self, held: list[pa.RecordBatch], rest: Iterable[pa.RecordBatch]) -> None:
        self.spill = Spill(".arrow")
        with storage_errors(DOING), pa.ipc.new_file(self.spill.path, self._schema) as writer:
            while held:
                writer.write_batch(held.pop(0))
            for batch in rest:
                writer.write_batch(batch)
        self._map(self.spill)

    def _map(self, spill: Spill) -> None:
        reader = pa.ipc.open_file(pa.memory_map(spill.path))
        self._use([reader.get_batch(n) for n in range(reader.num_record_batches)])

    def _use(self, batches: list[pa.RecordBatch]) -> None:
        self._batches = batches
        self._dense: dict[str, NDArray[Any] | None] = {}
        self._firsts = np.cumsum([0, *(batch.num_rows for batch in batches[:-1])])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_dense": {}, "_batches": [] if self.spill else self._batches}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.spill and not self.spill.is_lost:
            self._map(self.spill)


def is_numeric(kind: pa.DataType) -> bool:
    """Whether values of this type are numbers, booleans or arrays of them."""
    while is_array(kind):
        kind = kind.value_type
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def to_numpy(values: pa.Array, writable: bool = True) -> NDArray[Any] | None:
    """Return numeric values as one array, or None if any is NULL or their shapes differ."""
    shape = [len(values)]
    while is_array(values.type) and not values.null_count:
        lengths = values.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            return None
        shape.append(int(lengths.max(initial=0)))
        values = values.flatten()
    if values.null_count:
        return None
    array: NDArray[Any] = values.to_numpy(zero_copy_only=False, writable=writable)
    return array.reshape(shape)


def is_array(kind: pa.DataType) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))
