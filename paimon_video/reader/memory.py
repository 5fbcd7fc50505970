"""Memory for batches, and their way to a device."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.errors import ArgumentError, BackendError

_SMALLEST_RECYCLED = 1 << 20

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], torch.Tensor]


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    result: torch.dtype = getattr(torch, dtype.name)
    return result


def fresh_tensor(shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    # NumPy, unlike torch, asks for huge pages, which makes a large batch twice as fast to fill.
    return torch.from_numpy(np.empty(shape, dtype))


class Recycler:
    """Reuses a batch's memory once no tensor refers to it. Fresh pages cost more than the copy."""

    def __init__(self, spares: int) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=spares)

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST_RECYCLED:
            return fresh_tensor(shape, dtype)
        memory = self._take(size)
        # The tensor's storage keeps this view alive, and every tensor view keeps the storage.
        view = memory.view(dtype).reshape(shape)
        weakref.finalize(view, _give_back, weakref.ref(self), memory).atexit = False
        return torch.from_numpy(view)

    def _take(self, size: int) -> NDArray[np.uint8]:
        for _ in range(len(self._free)):
            try:
                memory = self._free.popleft()
            except IndexError:
                break
            if len(memory) == size:
                return memory
            self._free.append(memory)
        return np.empty(size, np.uint8)


def _give_back(recycler: Callable[[], Recycler | None], memory: NDArray[np.uint8]) -> None:
    if alive := recycler():
        alive._free.append(memory)


def pinned(shape: tuple[int, ...], dtype: np.dtype[Any]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch_dtype(dtype), pin_memory=True)


def checked_device(device: torch.device | str | int | None) -> torch.device | None:
    if device is None:
        return None
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={device!r} is no torch device: {error}") from None
    if target.type == "cuda" and not torch.cuda.is_available():
        raise BackendError(f"device={device!r} was asked for, but torch finds no CUDA GPU.")
    if target.type == "cuda" and target.index is None:
        return torch.device("cuda", torch.cuda.current_device())  # Threads have their own.
    return target


def map_tensors(value: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """Apply `function` to each tensor of a collated batch."""
    if isinstance(value, Mapping):
        return {key: map_tensors(item, function) for key, item in value.items()}
    if isinstance(value, tuple):
        items = [map_tensors(item, function) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return function(value) if isinstance(value, torch.Tensor) else value


def bytes_in(batch: Any) -> int:
    sizes: list[int] = []
    map_tensors(batch, lambda tensor: sizes.append(tensor.nbytes))
    return sum(sizes)
