"""Stack what `column_transforms` and `adapter` return."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from paimon_video.errors import DataError


def collate(values: Sequence[Any], name: str) -> Any:
    """Like torch's `default_collate`, but a list is a time axis: it is stacked, not transposed."""
    first = values[0]
    if isinstance(first, Mapping):
        if any(not isinstance(value, Mapping) or value.keys() != first.keys() for value in values):
            raise DataError(
                f"The samples' values of {name!r} do not all have the keys {list(first)}."
            )
        return {key: collate([value[key] for value in values], str(key)) for key in first}
    if isinstance(first, tuple):
        fields = [collate(field, name) for field in zip(*values, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if not _is_numeric(first):
        return list(values)
    try:
        return _stack(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"The samples' values of {name!r} cannot be stacked: {error}") from error


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and _is_numeric(value[0])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, torch.Tensor | int | float)


def _stack(values: Sequence[Any]) -> torch.Tensor:
    leaf: Any = values[0]
    while isinstance(leaf, list):
        leaf = leaf[0]
    if not isinstance(leaf, torch.Tensor):
        return torch.from_numpy(np.array(values))
    return torch.stack([_stack(value) if isinstance(value, list) else value for value in values])
