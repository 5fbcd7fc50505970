"""How a column is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from paimon_video import checks
from paimon_video.errors import ArgumentError


@dataclass(frozen=True)
class Decode:
    """How the frames of a column become tensors.

    Args:
        backend: "pyav", "torchcodec", or "auto", which is PyAV.
        device: where frames are decoded.
        size: `(height, width)`, or an int for the shorter side. Antialiased.
        mode: "rgb" and "gray" give uint8. "raw" keeps the stored channels and values,
            and resizes by nearest neighbour.
    """

    backend: Literal["auto", "pyav", "torchcodec"] = "auto"
    device: str = "cpu"
    size: int | tuple[int, int] | None = None
    mode: Literal["rgb", "gray", "raw"] = "rgb"

    def __post_init__(self) -> None:
        checks.one_of(self.backend, "backend", ("auto", "pyav", "torchcodec"))
        checks.one_of(self.mode, "mode", ("rgb", "gray", "raw"))
        object.__setattr__(self, "device", checks.one_of(str(self.device), "device", ("cpu",)))
        if isinstance(self.size, Sequence):
            if len(self.size) != 2:
                raise ArgumentError(f"size must be (height, width) or an int, not {self.size!r}.")
            object.__setattr__(self, "size", tuple(checks.integer(n, "size") for n in self.size))
        elif self.size is not None:
            object.__setattr__(self, "size", checks.integer(self.size, "size"))

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) that an upright picture of this size comes out at."""
        if self.size is None:
            return height, width
        if isinstance(self.size, tuple):
            return self.size
        shorter = min(height, width)
        return self.size * height // shorter, self.size * width // shorter
