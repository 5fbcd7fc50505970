"""Which samples each rank reads in an epoch, and in which order.

A checkpoint stores only the inputs of these functions, so their results must never change. That
is also why they use `RandomState`, whose stream NumPy keeps the same in all versions.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from paimon_video.arrays import Int64s
from paimon_video.sampling.lanes import Lanes, interleave, shuffle_blocks

Shuffle = bool | Literal["local"]


class Stage(NamedTuple):
    """A stretch of an epoch. A new one begins when a job resumes with other sizes."""

    world_size: int
    batch_size: int
    drop_last: bool
    lanes: Lanes | None
    batches: int = 0  # Consumed by each rank.


class Share(NamedTuple):
    samples: Int64s
    # For the local shuffle: the samples from one of these to the next are read by one lane.
    starts: Int64s | None = None


def samples_per_rank(total: int, world_size: int, batch_size: int, drop_last: bool) -> int:
    return total // (world_size * batch_size) * batch_size if drop_last else -(-total // world_size)


class EpochOrder:
    def __init__(self, sequence_ends: Int64s, shuffle: Shuffle, seed: int, epoch: int) -> None:
        self._ends, self._shuffle = sequence_ends, shuffle
        self._key = [word for n in (seed % 2**64, epoch % 2**64) for word in divmod(n, 2**32)]

    def share(self, stages: Sequence[Stage], rank: int) -> Share:
        """Return all that `rank` reads in the last of `stages`, padding included."""
        left: Any = np.arange(
            self._ends[-1], dtype=np.int32 if self._ends[-1] < 2**31 else np.int64
        )
        *earlier, current = stages
        for number, stage in enumerate(earlier):
            is_left = np.zeros(self._ends[-1], bool)
            is_left[left] = True
            for share in self._deal(left, stage, number, range(stage.world_size)):
                is_left[share.samples[: stage.batches * stage.batch_size]] = False
            left = np.flatnonzero(is_left)
        return next(self._deal(left, current, len(earlier), [rank]))

    def _deal(
        self, samples: Int64s, stage: Stage, number: int, ranks: Sequence[int]
    ) -> Iterator[Share]:
        total = len(samples)
        size = samples_per_rank(total, stage.world_size, stage.batch_size, stage.drop_last)
        random = np.random.RandomState([*self._key, number])
        begins = None
        if stage.lanes and total:
            samples, begins = shuffle_blocks(samples, self._ends, stage.lanes, random)
        elif self._shuffle:
            samples = random.permutation(samples)
        for rank in ranks:
            own = slice(*(n * total // stage.world_size for n in (rank, rank + 1)))
            order, starts = samples[own], None
            if stage.lanes and begins is not None and len(order):
                random = np.random.RandomState([*self._key, number, rank])
                order, starts = interleave(order, begins[own], stage.lanes, random)
            if len(order) < size:  # Shares differ by one sample at most.
                order = np.r_[order, order[-1] if len(order) else samples[own.start]]
            yield Share(order[:size], starts)
