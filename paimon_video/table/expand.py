"""Rows that each hold a whole sequence, as a row for each frame."""

import numpy as np
import pyarrow as pa

from paimon_video.errors import DataError
from paimon_video.table.cells import Int64s


class Expansion:
    """Follows a scan, and numbers the elements of `column` through all its rows."""

    def __init__(self, table_name: str, column: str, group_key: str) -> None:
        self._table_name, self._column = table_name, column
        self._group_key = group_key
        self._lengths: list[Int64s] = []
        self._names: pa.Array = pa.array([])
        self._rows = 0

    def keys(self, batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array]:
        """Take the next batch, and return the group and order key of each of its frames."""
        lengths = _lengths(batch.column(self._column))
        if self._group_key in batch.schema.names:
            self._names = batch.column(self._group_key)
        else:
            self._names = pa.array(np.arange(len(lengths)) + self._rows)
        self._lengths.append(lengths)
        self._rows += len(lengths)
        owners = np.repeat(np.arange(len(lengths)), lengths)
        numbers = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
        return self._names.take(owners), pa.array(numbers)

    def elements(self, batch: pa.RecordBatch, column: str) -> pa.Array:
        """Return a cell for each frame of the batch last taken. A NULL array gives NULLs."""
        arrays, lengths = batch.column(column), self._lengths[-1]
        valid = arrays.is_valid().to_numpy(zero_copy_only=False)
        own = _lengths(arrays)
        for row in np.flatnonzero(valid & (own != lengths))[:1]:
            raise DataError(
                f"The record with {self._group_key} {self._names[row].as_py()!r} of "
                f"{self._table_name} has sequences of unequal length: {lengths[row]} in "
                f"{self._column!r} and {own[row]} in {column!r}. Filter it out."
            )
        if valid.all():
            return arrays.flatten()
        present = np.repeat(valid, lengths)
        return arrays.flatten().take(pa.array(np.cumsum(present) - 1, mask=~present))

    def ends(self) -> Int64s:
        """Return, for each scanned row, how many frames there are up to its end."""
        return np.cumsum(np.concatenate(self._lengths))


def _lengths(arrays: pa.Array) -> Int64s:
    lengths: Int64s = arrays.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    return lengths
