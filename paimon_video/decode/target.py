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
    """The slots of some windows of `length` frames, in batches with a buffer each.

    In a mixture, each dataset's target writes its own rows of the same batches.
    """

    buffers: Sequence[Buffer]
    samples: int  # In all its batches.
    batch_size: int
    length: int
    unit: Unit
    augmentation: Augmentation | None
    is_raw: bool  # Masks and depth follow the geometry, and keep their values.
    room: int  # Frames in a window of the batch, which is longer if another dataset's is.
    places: list[int] | None = None  # Of its windows among `samples`, unless it has all.

    def stored_type(self, kind: PictureType) -> PictureType:
        """Return the type that a picture has once it is augmented."""
        shape, dtype = kind
        if (augmentation := self.augmentation) is None:
            return kind
        if augmentation.crop:
            augmentation.check(shape)
            shape = (shape[0], *augmentation.crop)
        return shape, "float32" if augmentation.normalizes and not self.is_raw else dtype

    def locate(self, slot: int) -> tuple[int, int, tuple[int, int]]:
        """Return a slot's batch, its region in that one's buffer, and its sample and step there."""
        sample, step = divmod(slot, self.length)
        batch, row = divmod(self.places[sample] if self.places else sample, self.batch_size)
        if self.unit == "batch":
            return batch, 0, (row, step)
        if self.unit == "window":
            return batch, row, (0, step)
        return batch, row * self.length + step, (0, 0)

    def tensor(self, slot: int, kind: PictureType) -> Any:
        """Return the unit that holds `slot`."""
        batch, region, _ = self.locate(slot)
        shape, dtype, _ = self._unit(batch, kind)
        return self.buffers[batch].tensor(region, shape, dtype)

    def slots(self, batch: int, region: int, kind: PictureType) -> Any:
        """Return a unit to write to, as `[B, T, C, H, W]` in any layout."""
        shape, dtype, order = self._unit(batch, kind)
        array = self.buffers[batch].array(region, shape, dtype)
        array = array.transpose(order) if isinstance(array, np.ndarray) else array.permute(order)
        return array[(None,) * (5 - len(shape))]

    def _unit(self, batch: int, kind: PictureType) -> tuple[Shape, str, list[int]]:
        picture, dtype = self.stored_type(kind)
        layout: str = self.augmentation.settings.layout if self.augmentation else "TCHW"
        if self.unit == "batch":
            axes, layout = "BTCHW", f"B{layout}"
        elif self.unit == "window":
            axes = "TCHW"
        else:
            axes, layout = "CHW", layout.replace("T", "")
        count = min(self.batch_size, self.samples - batch * self.batch_size)
        sizes = dict(zip("BTCHW", (count, self.room, *picture), strict=True))
        return tuple(sizes[axis] for axis in layout), dtype, [layout.index(axis) for axis in axes]


class Writer:
    """Puts pictures into a target's slots. Threads may fill different slots."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._units: dict[tuple[int, int, PictureType], Any] = {}

    def slot(self, slot: int, kind: PictureType) -> Any:
        """Return the `[C, H, W]` place of `slot`, for a picture that was decoded as `kind`."""
        batch, region, place = self._target.locate(slot)
        slots = self._units.get((batch, region, kind))
        if slots is None:
            slots = self._units[batch, region, kind] = self._target.slots(batch, region, kind)
        return slots[place]

    def put(self, picture: Picture, slots: Sequence[int], is_pad: bool = False) -> PictureType:
        target = self._target
        if not isinstance(picture, Yuv) or not picture.is_direct:
            picture = as_planes(picture)
            kind = type_of(picture)
        else:
            kind = (3, picture.kind.height, picture.kind.width), "uint8"
            if target.augmentation is None:
                picture.write(first := self.slot(slots[0], kind))
                picture, slots = first, slots[1:]
            elif len(slots) > 1:
                picture = picture.to_rgb()
        for slot in slots:
            out = self.slot(slot, kind)
            if target.augmentation is not None:
                target.augmentation.write(
                    slot // target.length, picture, out, target.is_raw, is_pad
                )
            elif isinstance(picture, tuple):
                for channel, plane in enumerate(picture):
                    out[channel] = plane
                picture = out  # Further slots take one copy, not one for each plane.
            else:
                out[...] = picture
        return kind
