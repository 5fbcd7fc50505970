"""`Augment`, applied while a picture is copied into its slot: cropped first, then made float."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paimon_video.errors import ArgumentError, DataError
from paimon_video.options import Augment
from paimon_video.plan.draws import uniform


class MismatchError(DataError):
    """Pictures that belong together differ in size or type."""


class Augmenter:
    """The draws of one batch, shared by all its decoded columns."""

    def __init__(self, augment: Augment, indices: NDArray[np.int64], seed: int, epoch: int) -> None:
        self.layout = augment.layout
        self.crop = augment.crop if isinstance(augment.crop, tuple) else None
        self.normalizes = augment.mean is not None or augment.std is not None
        std = np.asarray(augment.std or (1.0,))
        self._scales, self._biases = np.broadcast_arrays(
            1 / (255 * std), -np.asarray(augment.mean or (0.0,)) / std
        )
        draws = uniform(seed, epoch, indices, 3)
        self._places = draws[:, :2]
        self._sizes: list[tuple[int, ...] | None] = [None] * len(indices)
        self._lock = threading.Lock()
        self.crop_y, self.crop_x = np.zeros((2, len(indices)), np.int64)
        self.flipped = draws[:, 2] < augment.flip

    def place_crop(self, sample: int, size: tuple[int, ...]) -> None:
        """Fix the sample's crop, now that its (height, width) is known."""
        if self.crop is None:
            return
        with self._lock:
            if self._sizes[sample] not in (None, size):
                raise MismatchError(f"{self._sizes[sample]} and {size}, which share one crop")
            room = np.subtract(size, self.crop)
            if room.min() < 0:
                raise ArgumentError(
                    f"Augment(crop={self.crop}) is larger than a frame of {size}. "
                    "Choose a smaller crop, or resize first with Decode(size=...)."
                )
            self._sizes[sample] = size
            self.crop_y[sample], self.crop_x[sample] = self._places[sample] * (room + 1)

    def size_of(self, sample: int) -> tuple[int, ...] | None:
        return self._sizes[sample]

    def view(self, sample: int, plane: Any) -> Any:
        if self.crop is not None:
            top, left = self.crop_y[sample], self.crop_x[sample]
            plane = plane[top : top + self.crop[0], left : left + self.crop[1]]
        if not self.flipped[sample]:
            return plane
        return plane[:, ::-1] if isinstance(plane, np.ndarray) else plane.flip(1)

    def normalize(self, picture: Any) -> None:
        """Scale a float32 `[C, H, W]` array or tensor in place."""
        if len(self._scales) not in (1, len(picture)):
            raise ArgumentError("mean and std have three values, but mode='gray' has one channel.")
        for channel, plane in enumerate(picture):
            plane *= float(self._scales[channel % len(self._scales)])
            plane += float(self._biases[channel % len(self._scales)])
