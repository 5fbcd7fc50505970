"""The columns of a batch that are not decoded."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.errors import ArgumentError, DataError
from paimon_video.reader.request import Padding
from paimon_video.reader.sink import Form
from paimon_video.table.frames import FrameIndex
from paimon_video.table.values import is_numeric, to_numpy

BLOB_PARALLELISM = 64


def read_values(
    index: FrameIndex,
    column: str,
    positions: NDArray[np.int64],
    form: Form,
    padding: Padding | None = None,
    blob_parallelism: int = BLOB_PARALLELISM,
) -> Any:
    """Return the batch's tensor, or for each sample a tensor or a list."""
    if form == "lists" or not is_numeric(index.schema.field(column).type):
        values = index.to_list(column, positions.ravel(), blob_parallelism)
        for slot in np.flatnonzero(padding.where) if padding else ():
            values[slot] = copy.deepcopy(padding and padding.value)
        length = positions.shape[1]
        return [values[start : start + length] for start in range(0, len(values), length)]
    if form == "batch":
        return torch.from_numpy(_numbers(index, column, positions, padding))
    windows = []
    for sample, window in enumerate(positions):  # Each on its own: their shapes may differ.
        own = padding and Padding(padding.where[sample], padding.value)
        windows.append(torch.from_numpy(_numbers(index, column, window, own)))
    return windows


def _numbers(
    index: FrameIndex, column: str, positions: NDArray[np.int64], padding: Padding | None
) -> NDArray[Any]:
    flat = positions.ravel()
    values = index.take(column, flat)
    array = to_numpy(values)
    if array is None:
        rows = [to_numpy(values[n : n + 1]) for n in range(len(values))]
        shapes = [None if row is None else row.shape for row in rows]
        odd = next(n for n, shape in enumerate(shapes) if shape is None or shape != shapes[0])
        raise DataError(
            f"The value at {index.describe(column, int(flat[odd]))} holds a NULL or has another "
            "shape than its neighbours, so they make no tensor. Filter it out, or convert the "
            "column with column_transforms and output='lists'."
        )
    array = array.reshape(*positions.shape, *array.shape[1:])
    if padding is not None and padding.where.any():
        try:
            value = np.asarray(padding.value)
            array[padding.where] = np.broadcast_to(value, array.shape[positions.ndim :])
            fits = value.dtype.kind in "biuf" and (
                array.dtype.kind == "f" or (array[padding.where] == value).all()
            )
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits:
            raise ArgumentError(
                f"pad_values[{column!r}] is {padding.value!r}, which does not fit the column's "
                f"{array.dtype} values of shape {list(array.shape[positions.ndim :])}."
            )
    return array
