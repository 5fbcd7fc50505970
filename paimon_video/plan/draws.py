"""Random numbers that depend only on (seed, epoch, index), whoever computes them and when."""

import numpy as np
from numpy.typing import NDArray


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of the SplitMix64 generator."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def uniform(seed: int, epoch: int, indices: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """Return `count` numbers in [0, 1) for each index."""
    state = _mix(_mix(np.array([seed % 2**64], np.uint64)) ^ np.uint64(epoch % 2**64))
    state = _mix(state ^ indices.astype(np.uint64))
    bits = _mix(state[:, None] ^ np.arange(count, dtype=np.uint64)) >> np.uint64(11)
    return bits.astype(np.float64) * 2.0**-53
