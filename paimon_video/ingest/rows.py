"""Per-frame columns, as users hold them, to an Arrow table."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from paimon_video.errors import ArgumentTypeError, DataError
from paimon_video.table.values import is_array

_IMAGE = re.compile(rb"\x89PNG\r\n|\xff\xd8\xff|RIFF....WEBP", re.DOTALL)

# Paimon has no unsigned, half or large types, and takes large_binary to mean BLOB.
_STORED_AS = {
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.int64(),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
}


def to_table(rows: Any, owner: str) -> pa.Table:
    """Take an Arrow table, a DataFrame, a dict of columns or a list of row dicts."""
    if isinstance(rows, Sequence) and all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        rows = {name: [row.get(name) for row in rows] for name in names}
    elif isinstance(rows, pa.Table | pa.RecordBatch):
        rows = dict(zip(rows.column_names, rows.columns, strict=True))
    elif hasattr(rows, "columns"):
        rows = {name: rows[name] for name in rows.columns}
    if not isinstance(rows, Mapping) or not all(isinstance(name, str) for name in rows):
        raise ArgumentTypeError(
            f"The rows of {owner} must be a dict of named columns, a list of dicts, a DataFrame "
            f"or an Arrow table, not {type(rows).__name__}."
        )
    columns = {}
    for name, values in rows.items():
        try:
            array = _to_array(values)
            kind = pa.large_binary() if _holds_images(array) else _stored_type(array.type)
            columns[name] = array.cast(kind)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise DataError(
                f"The column {name!r} of {owner} must hold one value for each frame: {error}"
            ) from error
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The columns of {owner} differ in length: {lengths}.")
    return pa.table(columns)


def _to_array(values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes):
        raise TypeError("it is a single value")
    if isinstance(values, list | tuple):
        # Arrays or tensors, one for each frame. Arrow itself takes only flat NumPy arrays.
        shapes = {getattr(value, "shape", None) for value in values}
        if len(shapes) == 1 and None not in shapes and not isinstance(values[0], bytes):
            values = np.stack([_to_numpy(value) for value in values])
    if isinstance(values, np.ndarray) and values.dtype.kind == "S":
        return pa.array([_with_trailing_zeros(value) for value in values.tolist()], pa.binary())
    values = _to_numpy(values) if hasattr(values, "detach") else values
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        return pa.array(values)
    inner = _to_array(values.reshape(len(values) * values.shape[1], *values.shape[2:]))
    return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], inner)


def is_image(value: Any) -> bool:
    return isinstance(value, bytes | bytearray) and _IMAGE.match(value) is not None


def _holds_images(array: pa.Array) -> bool:
    """Images become a BLOB column, from which one can be read without its neighbours."""
    if not pa.types.is_binary(array.type):
        return False
    return is_image(next((cell.as_py() for cell in array if cell.is_valid), None))


def _with_trailing_zeros(value: bytes) -> bytes:
    """NumPy's byte strings drop zeros at their end, where a WebP file may have them."""
    is_webp = value.startswith(b"RIFF") and is_image(value)
    missing = 8 + int.from_bytes(value[4:8], "little") - len(value) if is_webp else 0
    return value + bytes(missing if 0 < missing < 4096 else 0)


def _to_numpy(value: Any) -> Any:
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def _stored_type(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _stored_type(kind.value_type)
    if is_array(kind):
        return pa.list_(_stored_type(kind.value_type))
    return _STORED_AS.get(kind, kind)
