"""A batch's way to its device."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from paimon_video.decode import cuda
from paimon_video.errors import ArgumentError, BackendError
from paimon_video.options import Decode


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


def pin(batch: Any) -> Any:
    """Return the batch in pinned memory, from which a copy to a GPU is asynchronous."""
    return map_tensors(batch, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)


def hand_over(batch: Any, decodes: Iterable[Decode]) -> Any:
    """Return a batch or samples, with what lies on a GPU made safe for this thread's stream."""
    if devices := {torch.device(options.device).type for options in decodes if options.on_gpu}:
        for tensor in _tensors_in(batch):
            if tensor.device.type in devices:
                cuda.hand_over(tensor)
    return batch


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
