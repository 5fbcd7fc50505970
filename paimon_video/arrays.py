"""Names and helpers for arrays of indices."""

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]
Bools = NDArray[np.bool_]


def evenly(positions: Int64s, count: int) -> Int64s:
    """Return at most `count` of `positions`, evenly spaced from the first to the last."""
    picks = np.linspace(0, len(positions) - 1, min(count, len(positions)))
    return positions[picks.round().astype(np.int64)]


def concatenated_ranges(starts: Int64s, stops: Int64s) -> Int64s:
    """Return `range(start, stop)` of each pair, one after another."""
    lengths = stops - starts
    shifts = starts - (np.cumsum(lengths) - lengths)
    joined: Int64s = np.arange(lengths.sum()) + np.repeat(shifts, lengths)
    return joined
