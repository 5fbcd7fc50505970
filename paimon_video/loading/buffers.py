"""Memory for batches in this process."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.decode import cuda
from paimon_video.decode.target import Shape

_SMALLEST_RECYCLED = 1 << 20

Allocate = Callable[[Shape, str], torch.Tensor]


def fresh_tensor(shape: Shape, dtype: str) -> torch.Tensor:
    # NumPy, unlike torch, asks for huge pages, which makes a large batch twice as fast to fill.
    return torch.from_numpy(np.empty(shape, dtype))


def pinned_tensor(shape: Shape, dtype: str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), pin_memory=True)


class Recycler:
    """Reuses a batch's memory once no tensor refers to it. Fresh pages cost more than the copy."""

    def __init__(self, spares: int) -> None:
        self.spares = spares
        self._free: deque[NDArray[np.uint8]] = deque()

    def __call__(self, shape: Shape, dtype: str) -> torch.Tensor:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _SMALLEST_RECYCLED:
            return fresh_tensor(shape, dtype)
        memory = self._take(size)
        # The tensor's storage keeps this view alive, and every tensor view keeps the storage.
        view = memory[:size].view(dtype).reshape(shape)
        weakref.finalize(view, _give_back, weakref.ref(self), memory).atexit = False
        return torch.from_numpy(view)

    def _take(self, size: int) -> NDArray[np.uint8]:
        try:
            memory = self._free.pop()
        except IndexError:
            return np.empty(size, np.uint8)
        return memory if len(memory) >= size else np.empty(size, np.uint8)


def _give_back(recycler: Callable[[], Recycler | None], memory: NDArray[np.uint8]) -> None:
    if (alive := recycler()) and len(alive._free) < alive.spares:
        alive._free.append(memory)


class LocalBuffer:
    """A buffer that only this process writes to. It lies on `device` if that is a GPU."""

    def __init__(self, allocate: Allocate = fresh_tensor, device: str = "cpu") -> None:
        self._allocate, self._device = allocate, device
        self._tensors: dict[tuple[int, Shape, str], torch.Tensor] = {}
        self._lock = threading.Lock()

    def array(self, region: int, shape: Shape, dtype: str) -> Any:
        tensor = self.tensor(region, shape, dtype)
        return tensor.numpy() if self._device == "cpu" else tensor

    def tensor(self, region: int, shape: Shape, dtype: str) -> torch.Tensor:
        key = region, shape, dtype
        with self._lock:
            if key not in self._tensors:
                self._tensors[key] = self._new(shape, dtype)
            return self._tensors[key]

    def hand_over(self) -> None:
        """Its tensors own their memory."""

    def _new(self, shape: Shape, dtype: str) -> torch.Tensor:
        if self._device == "cpu":
            return self._allocate(shape, dtype)
        return cuda.new_tensor(shape, dtype, self._device)
