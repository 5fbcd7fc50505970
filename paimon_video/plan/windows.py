"""Which rows make each sample. Holds a few numbers for each sequence and none for each row."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paimon_video.plan.offsets import WindowShape

Int64s = NDArray[np.int64]


class Anchors(NamedTuple):
    """For each sample: its sequence, and how far into it the sample's offset 0 lies."""

    sequences: Int64s
    steps: Int64s


class Windows:
    """The samples of sequences that begin at positions `starts` and have `lengths` rows."""

    def __init__(self, shape: WindowShape, starts: Int64s, lengths: Int64s) -> None:
        self.shape = shape
        self._starts, self._lengths = starts, lengths
        self._offsets = {name: np.array(values) for name, values in shape.offsets.items()}
        self._stride = min(shape.stride, int(lengths.max()))

        # Anchors lie every `stride` rows from a sequence's first, whatever is then dropped.
        low, high = shape.reach
        self._scheduled = -(-lengths // self._stride)
        self._first_whole = -(min(low, 0) // self._stride)
        last_whole = (lengths - 1 - max(high, 0)) // self._stride
        self._whole = np.maximum(last_whole + 1 - self._first_whole, 0)
        self.counts: Int64s = self._whole if shape.boundary == "drop" else self._scheduled
        self.ends = np.cumsum(self.counts)

    def __len__(self) -> int:
        return int(self.ends[-1])

    def first_incomplete(self) -> int | None:
        """Return the position of the first anchor whose window passes an end of its sequence."""
        for sequence in np.flatnonzero(self._whole < self._scheduled)[:1]:
            before = 0 if self._first_whole else self._whole[sequence]
            return int(self._starts[sequence] + before * self._stride)
        return None

    def anchors(self, indices: Int64s) -> Anchors:
        sequences = np.searchsorted(self.ends, indices, side="right")
        nth = indices - self.ends[sequences] + self.counts[sequences]
        dropped = self._first_whole if self.shape.boundary == "drop" else 0
        return Anchors(sequences, (nth + dropped) * self._stride)

    def positions(self, anchors: Anchors, column: str) -> tuple[Int64s, NDArray[np.bool_]]:
        """Return `[B, T]` positions, held at the sequence's ends, and which are padding."""
        steps = anchors.steps[:, None] + self._offsets[column]
        held = np.minimum(np.maximum(steps, 0), self._lengths[anchors.sequences, None] - 1)
        return self._starts[anchors.sequences, None] + held, held != steps

    def past_the_end(self, anchors: Anchors, window_size: int) -> NDArray[np.bool_]:
        left = self._lengths[anchors.sequences] - anchors.steps
        return np.arange(window_size) >= left[:, None]
