"""Where the pictures of one column of one batch land."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.decode.planes import Planes

# What owns a storage: each frame, each [T, ...] window, or the whole [B, T, ...] batch.
Form = Literal["lists", "tensors", "batch"]

PictureType = tuple[tuple[int, ...], np.dtype[Any]]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], torch.Tensor]


def fresh_tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    # NumPy, unlike torch, asks for huge pages, which makes a large batch twice as fast to fill.
    return torch.from_numpy(np.empty(shape, dtype))


def type_of(picture: Planes) -> PictureType:
    return (len(picture), *picture[0].shape), picture[0].dtype.newbyteorder("=")


class MismatchError(Exception):
    """Two pictures that must be stacked differ in shape or type."""


class Sink:
    """Allocates once the first picture shows its size. Threads may fill different slots."""

    def __init__(self, samples: int, length: int, form: Form, allocate: Allocate | None) -> None:
        self._allocate_batch = allocate
        self._length = length
        self._form = form
        self._lock = threading.Lock()
        self._types: list[PictureType | None] = [None] * samples
        self._windows: list[Sequence[NDArray[Any]] | NDArray[Any]] = [()] * samples
        self._batch: torch.Tensor | None = None

    def put(self, picture: Planes, slots: list[tuple[int, int]]) -> None:
        kind = type_of(picture)
        for sample, step in slots:
            out = self.slot(sample, step, kind)
            if isinstance(picture, tuple):
                for channel, plane in enumerate(picture):
                    out[channel] = plane
            else:
                out[...] = picture

    def type_at(self, sample: int) -> PictureType | None:
        return self._types[sample]

    def slot(self, sample: int, step: int, kind: PictureType) -> NDArray[Any]:
        if self._types[sample] is None:
            with self._lock:
                if self._types[sample] is None:
                    self._allocate(sample, kind)
        if (other := self._types[sample]) != kind and other is not None:
            raise MismatchError(" and ".join(f"{list(s)} {dtype}" for s, dtype in (other, kind)))
        out: NDArray[Any] = self._windows[sample][step]
        return out

    def _allocate(self, sample: int, kind: PictureType) -> None:
        shape, dtype = kind
        if self._form == "batch":
            allocate = self._allocate_batch or fresh_tensor
            self._batch = allocate((len(self._types), self._length, *shape), dtype)
            self._windows = list(self._batch.numpy())
            self._types = [kind] * len(self._types)
            return
        if self._form == "tensors":
            self._windows[sample] = np.empty((self._length, *shape), dtype)
        else:
            self._windows[sample] = [np.empty(shape, dtype) for _ in range(self._length)]
        self._types[sample] = kind

    def tensors(self) -> Any:
        """Return the batch's tensor, or for each sample a tensor or a list of them."""
        if self._form == "batch":
            return self._batch
        if self._form == "tensors":
            return [torch.from_numpy(window) for window in self._windows]
        return [
            [torch.from_numpy(frame) for frame in window] or [None] * self._length
            for window in self._windows
        ]
