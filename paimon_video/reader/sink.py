"""Where the pictures of one column of one batch land."""

import threading
from typing import Any, Literal

import numpy as np
import torch

from paimon_video.decode.planes import Planes
from paimon_video.options import Decode
from paimon_video.reader.augmenter import Augmenter, MismatchError
from paimon_video.reader.memory import Allocate, fresh_tensor, torch_dtype

# What owns a storage: each frame, each [T, ...] window, or the whole [B, T, ...] batch.
Form = Literal["lists", "tensors", "batch"]

PictureType = tuple[tuple[int, ...], np.dtype[Any]]


def type_of(picture: Planes) -> PictureType:
    first = picture[0]
    dtype = first.dtype.newbyteorder("=") if isinstance(first, np.ndarray) else np.dtype(np.uint8)
    return (len(picture), *first.shape), dtype


def _check_same(one: PictureType, other: PictureType) -> None:
    if one != other:
        raise MismatchError(" and ".join(f"{list(shape)} {dtype}" for shape, dtype in (one, other)))


class Sink:
    """Allocates once the first picture shows its size. Threads may fill different slots."""

    def __init__(
        self,
        shape: tuple[int, ...],
        form: Form,
        options: Decode,
        allocate: Allocate | None,
        augmenter: Augmenter | None,
    ) -> None:
        self._samples, self._length = shape
        self._form, self._options, self._augmenter = form, options, augmenter
        self._allocate = allocate if allocate and form == "batch" else fresh_tensor
        self._layout = augmenter.layout if augmenter else "TCHW"
        self._normalizes = bool(augmenter and augmenter.normalizes and options.mode != "raw")
        self._lock = threading.Lock()
        self._types: list[PictureType | None] = [None] * self._samples  # As decoded.
        self._slots: list[Any] = [None] * self._samples  # [T, C, H, W] views, to write through.
        self._windows: list[Any] = [None] * self._samples
        self._batch: tuple[PictureType, torch.Tensor, Any] | None = None

    def put(self, picture: Planes, slots: list[tuple[int, int]]) -> None:
        kind, augmenter = type_of(picture), self._augmenter
        for sample, step in slots:
            out = self.slot(sample, step, kind)
            if augmenter is None and not isinstance(picture, tuple):
                out[...] = picture
                continue
            for channel, plane in enumerate(picture):
                out[channel] = augmenter.view(sample, plane) if augmenter else plane
            if augmenter and self._normalizes:
                augmenter.normalize(out)

    def type_at(self, sample: int) -> PictureType | None:
        """Return the type that a picture for this sample must have, if that is settled."""
        is_tied_to_others = self._form == "batch" and not (self._augmenter and self._augmenter.crop)
        return next(filter(None, self._types), None) if is_tied_to_others else self._types[sample]

    def slot(self, sample: int, step: int, kind: PictureType) -> Any:
        if self._types[sample] is None:
            with self._lock:
                if self._types[sample] is None:
                    self._make_room(sample, kind)
                    self._types[sample] = kind
        _check_same(self._types[sample] or kind, kind)
        return self._slots[sample][step]

    def _make_room(self, sample: int, kind: PictureType) -> None:
        shape, dtype = kind
        if self._augmenter is not None:
            self._augmenter.place_crop(sample, shape[1:])
            shape = (shape[0], *(self._augmenter.crop or shape[1:]))
        kind = shape, np.dtype(np.float32) if self._normalizes else dtype
        if self._form == "lists":
            layout = self._layout.replace("T", "")
            frames = [self._new("CHW", layout, *kind) for _ in range(self._length)]
            self._windows[sample], self._slots[sample] = map(list, zip(*frames, strict=True))
        elif self._form == "tensors":
            window = self._new("TCHW", self._layout, (self._length, *shape), kind[1])
            self._windows[sample], self._slots[sample] = window
        else:
            if self._batch is None:
                whole = self._samples, self._length, *shape
                self._batch = kind, *self._new("BTCHW", f"B{self._layout}", whole, kind[1])
            _check_same(self._batch[0], kind)
            self._slots[sample] = self._batch[2][sample]

    def _new(
        self, axes: str, layout: str, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> tuple[torch.Tensor, Any]:
        """Return a tensor in `layout`, and a view of it in the order of `axes`."""
        stored = tuple(shape[axes.index(axis)] for axis in layout)
        order = [layout.index(axis) for axis in axes]
        if self._options.on_gpu:
            tensor = torch.empty(stored, dtype=torch_dtype(dtype), device=self._options.device)
            return tensor, tensor.permute(order)
        tensor = self._allocate(stored, dtype)
        return tensor, tensor.numpy().transpose(order)

    def tensors(self) -> Any:
        """Return the batch's tensor, or for each sample a tensor or a list of them."""
        if self._batch is not None:
            return self._batch[1]
        return [[None] * self._length if window is None else window for window in self._windows]
