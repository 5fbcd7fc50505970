"""The loader's order, for torch's own DataLoader."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any, Self

from torch.utils.data import Sampler

from paimon_video.datasets.base import EpochIndex, SampleDataset, parts_of
from paimon_video.loading.budget import MEMORY
from paimon_video.loading.schedule import BatchSize, Choices, Schedule
from paimon_video.sampling.order import Shuffle

_SHARDERS = "BatchSamplerShard", "DataLoaderDispatcher"


class WindowSampler(Sampler[list[int]]):
    """Yields the batches of indices that a `WindowLoader` with the same arguments reads.

    Pass it as `DataLoader(dataset, batch_sampler=...)`. Each index carries its epoch, which is
    how `set_epoch` reaches persistent workers. Under `accelerator.prepare`, Accelerate deals the
    batches out to the ranks, and this sampler does not do so again.
    """

    def __init__(
        self,
        dataset: SampleDataset,
        batch_size: BatchSize,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        memory: int = MEMORY,
        rank: int | None = None,
        world_size: int | None = None,
        weights: Any = None,
        balance: str | None = None,
        samples: int | None = None,
    ) -> None:
        choices = Choices(
            batch_size,
            shuffle,
            seed,
            drop_last,
            memory,
            rank,
            world_size,
            weights,
            balance,
            samples,
        )
        self._schedule = schedule = Schedule(parts_of(dataset), choices)
        self.batch_size = None if schedule.apart else schedule.batch_sizes[0]
        self.drop_last = schedule.drop_last

    @property
    def sampler(self) -> Self:
        """The sampler itself. Lightning and Accelerate call `batch_sampler.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        self._notice_accelerate()
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass is the next epoch."""
        self._schedule.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        self._notice_accelerate()
        schedule = self._schedule
        with schedule.next_pass() as current:
            for dealt in current.order.batches():
                indices, seed, epoch, repeats = current.draws.keys(dealt.draws)
                times = [0] * len(indices) if repeats is None else repeats.tolist()
                schedule.epochs.count_batch(current.progress)
                pairs = zip(indices.tolist(), times, strict=True)
                yield [EpochIndex(index, (seed, epoch), n, schedule.apart) for index, n in pairs]

    def _notice_accelerate(self) -> None:
        """Accelerate shards any batch sampler, and tells it nothing. Only the caller shows it."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            is_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
            if is_accelerate and frame.f_code.co_qualname.partition(".")[0] in _SHARDERS:
                self._schedule.leave_ranks_to("Accelerate")
                return
