"""Where the pictures of one column land.

A *slot* is one frame of one sample, numbered `sample * length + step`. Nobody knows a picture's
size for sure before it is decoded, so a buffer makes room when the first one arrives.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from paimon_video.decode.augment import Augmentation
from paimon_video.decode.yuv import Picture, Yuv, as_planes

Shape = tuple[int, ...]
PictureType = tuple[Shape, str]  # [C, H, W] and the dtype's name.

# What lies in one piece of memory: each frame, each [T, ...] window, or the [B, T, ...] batch.
Unit = Literal["frame", "window", "batch"]

_DTYPES = {1: "uint8", 2: "uint16", 4: "float32"}


def type_of(picture: Picture) -> PictureType:
    picture = as_planes(picture)
    first = picture[0]
    is_array = isinstance(first, np.ndarray)
    return (len(picture), *first.shape), _DTYPES[first.itemsize] if is_array else "uint8"


class Buffer(Protocol):
    """The memory of one column of one batch, as numbered regions. Threads may share it."""

    def array(self, region: int, shape: Shape, dtype: str) -> Any:
        """Return the region to write to: a NumPy array, or a tensor on a GPU."""

    def tensor(self, region: int, shape: Shape, dtype: str) -> Any:
        """Return what was written there, as the tensor that the user gets."""

    def hand_over(self) -> None:
        """Say that the batch is finished, and that only its tensors are used from now on."""


class Target(NamedTuple):
    """The slots of `samples` windows of `length` frames, with a buffer for each batch."""

    buffers: Sequence[Buffer]
    samples: int
    batch_size: int
    length: int
    unit: Unit
    augmentation: Augmentation | None
    normalizes: bool

    def stored_type(self, kind: PictureType) -> PictureType:
        """Return the type that a picture has once it is augmented."""
        shape, dtype = kind
        if self.augmentation is not None and self.augmentation.crop:
            self.augmentation.check(shape)
            shape = (shape[0], *self.augmentation.crop)
        return shape, "float32" if self.normalizes else dtype

    def tensor(self, slot: int, kind: PictureType) -> Any:
        """Return the unit that holds `slot`."""
        buffer, region, shape, dtype, _ = self._unit(slot, kind)
        return buffer.tensor(region, shape, dtype)

    def slots(self, slot: int, kind: PictureType) -> Any:
        """Return the unit that holds `slot`, to write to, as `[B, T, C, H, W]` in any layout."""
        buffer, region, shape, dtype, order = self._unit(slot, kind)
        array = buffer.array(region, shape, dtype)
        array = array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)
        return array[(None,) * (5 - len(shape))]

    def _unit(self, slot: int, kind: PictureType) -> tuple[Buffer, int, Shape, str, list[int]]:
        batch, place = divmod(slot, self.batch_size * self.length)
        picture, dtype = self.stored_type(kind)
        layout: str = self.augmentation.settings.layout if self.augmentation else "TCHW"
        if self.unit == "batch":
            region, axes, layout = 0, "BTCHW", f"B{layout}"
        elif self.unit == "window":
            region, axes = place // self.length, "TCHW"
        else:
            region, axes, layout = place, "CHW", layout.replace("T", "")
        count = min(self.batch_size, self.samples - batch * self.batch_size)
        sizes = dict(zip("BTCHW", (count, self.length, *picture), strict=True))
        shape = tuple(sizes[axis] for axis in layout)
        return self.buffers[batch], region, shape, dtype, [layout.index(axis) for axis in axes]


class Writer:
    """Puts pictures into a target's slots. Threads may fill different slots."""

    def __init__(self, target: Target) -> None:
        self._target = target
        per_batch = target.batch_size * target.length
        self._per_unit = {"frame": 1, "window": target.length, "batch": per_batch}[target.unit]
        self._units: dict[tuple[int, PictureType], Any] = {}

    def slot(self, slot: int, kind: PictureType) -> Any:
        """Return the `[C, H, W]` place of `slot`, for a picture that was decoded as `kind`."""
        unit, place = divmod(slot, self._per_unit)
        slots = self._units.get((unit, kind))
        if slots is None:
            slots = self._units[unit, kind] = self._target.slots(slot, kind)
        return slots[divmod(place, self._target.length)]

    def put(self, picture: Picture, slots: Sequence[int]) -> PictureType:
        target = self._target
        if isinstance(picture, Yuv) and target.augmentation is None and picture.is_direct:
            kind: PictureType = (3, picture.kind.height, picture.kind.width), "uint8"
            picture.write(first := self.slot(slots[0], kind))
            picture, slots = first, slots[1:]
        else:
            picture = as_planes(picture)
            kind = type_of(picture)
        for slot in slots:
            out = self.slot(slot, kind)
            if target.augmentation is not None:
                target.augmentation.write(slot // target.length, picture, out, target.normalizes)
            elif isinstance(picture, tuple):
                for channel, plane in enumerate(picture):
                    out[channel] = plane
                picture = out  # Further slots take one copy, not one for each plane.
            else:
                out[...] = picture
        return kind
