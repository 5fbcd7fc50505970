"""Tell torchvision which tensors are pictures. Imported only once the user has imported it.

Of a list or dict of plain tensors, its transforms change only the first, whatever that is.
"""

from typing import Any

import torch
from torchvision import tv_tensors


class Frame(tv_tensors.Image):  # type: ignore[misc]
    pass


class Frames(tv_tensors.Video):  # type: ignore[misc]
    pass


class Labels(tv_tensors.Mask):  # type: ignore[misc]
    """Masks and depth, which follow a crop or a flip but get no change of colour."""


def marked(value: Any, is_mask: bool = False) -> Any:
    """Take one sample's pictures, as a tensor or a list of them."""
    if type(value) is list:
        return [marked(item, is_mask) for item in value]
    if type(value) is not torch.Tensor or value.ndim < 3:
        return value
    if is_mask:
        return value.as_subclass(Labels)
    return value.as_subclass(Frame if value.ndim == 3 else Frames)


def unmarked(value: Any) -> Any:
    """Return what a function has made of marked pictures, with plain tensors again."""
    if isinstance(value, Frame | Frames | Labels):
        return value.as_subclass(torch.Tensor)
    if type(value) is dict:
        return {key: unmarked(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(unmarked, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(unmarked, value))
    return value
