"""`Augment`, applied while a picture is copied into its slot: cropped first, then made float."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paimon_video.decode.planes import Planes
from paimon_video.errors import ArgumentError
from paimon_video.options import Augment

DRAWS = 3


class Augmentation(NamedTuple):
    """An `Augment` with the numbers that some samples drew, which all their columns share."""

    settings: Augment
    draws: NDArray[np.float64]  # For each sample, in [0, 1): crop's top, crop's left, and flip.

    @property
    def crop(self) -> tuple[int, int] | None:
        return self.settings.crop if isinstance(self.settings.crop, tuple) else None

    @property
    def normalizes(self) -> bool:
        return self.settings.mean is not None or self.settings.std is not None

    @property
    def flipped(self) -> NDArray[np.bool_]:
        return self.draws[:, 2] < self.settings.flip

    def check(self, shape: tuple[int, ...]) -> None:
        if self.crop is not None and (shape[1] < self.crop[0] or shape[2] < self.crop[1]):
            raise ArgumentError(
                f"Augment(crop={self.crop}) is larger than a frame of {shape[1:]}. "
                "Choose a smaller crop, or resize first with Decode(size=...)."
            )

    def corner(self, sample: int, size: tuple[int, ...]) -> tuple[int, int]:
        """Return the top and the left of the sample's crop in a picture of (height, width)."""
        height, width = self.crop or size
        down, across, _ = self.draws[sample].tolist()
        return int(down * (size[0] - height + 1)), int(across * (size[1] - width + 1))

    def write(self, sample: int, picture: Planes, out: Any, normalize: bool) -> None:
        """Write the sample's view of `picture` into a `[C, H, W]` array or tensor."""
        top, left = self.corner(sample, picture[0].shape)
        is_flipped = self.draws.item(sample, 2) < self.settings.flip
        for channel, plane in enumerate(picture):
            view: Any = plane[top : top + out.shape[1], left : left + out.shape[2]]
            if is_flipped:
                view = view[:, ::-1] if isinstance(view, np.ndarray) else view.flip(1)
            out[channel] = view
        if normalize:
            for plane, (scale, bias) in zip(out, _lines(self.settings, len(out)), strict=True):
                plane *= scale
                plane += bias


@functools.lru_cache(64)
def _lines(settings: Augment, channels: int) -> list[list[float]]:
    """Return each channel's scale and bias."""
    std, mean = np.asarray(settings.std or (1.0,)), np.asarray(settings.mean or (0.0,))
    if max(len(std), len(mean)) not in (1, channels):
        raise ArgumentError("mean and std have three values, but mode='gray' has one channel.")
    lines = np.broadcast_arrays(1 / (255 * std), -mean / std, np.empty(channels))[:2]
    result: list[list[float]] = np.transpose(lines).tolist()
    return result
