"""Random numbers that depend only on (seed, epoch, index), whoever computes them and when."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of the SplitMix64 generator."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> np.uint64(31)


def _states(seed: int, epoch: int, indices: NDArray[np.int64]) -> NDArray[np.uint64]:
    state = _mix(_mix(np.array([seed % 2**64], np.uint64)) ^ np.uint64(epoch % 2**64))
    return _mix(state ^ indices.astype(np.uint64))


def uniform(seed: int, epoch: int, indices: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """Return `count` numbers in [0, 1) for each index."""
    state = _states(seed, epoch, indices)
    bits = _mix(state[:, None] ^ np.arange(count, dtype=np.uint64)) >> np.uint64(11)
    return bits.astype(np.float64) * 2.0**-53


class Keys(NamedTuple):
    """All that the random draws of some samples depend on."""

    indices: NDArray[np.int64]
    seed: int = 0
    epoch: int = 0

    def part(self, samples: slice) -> "Keys":
        return self._replace(indices=self.indices[samples])

    def uniform(self, count: int) -> NDArray[np.float64]:
        return uniform(self.seed, self.epoch, self.indices, count)

    def seeds(self) -> list[int]:
        """Return a seed for each sample's own generators, unrelated to its `uniform` numbers."""
        seeds: list[int] = _mix(~_states(self.seed, self.epoch, self.indices)).tolist()
        return seeds
