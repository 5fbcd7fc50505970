"""The loader's order, for torch's own DataLoader."""

from collections.abc import Iterator

from torch.utils.data import Sampler

from paimon_video.datasets.windows import ContiguousWindowDataset, EpochIndex, source_of
from paimon_video.loading.budget import MEMORY
from paimon_video.loading.schedule import Schedule
from paimon_video.sampling.order import Shuffle


class WindowSampler(Sampler[list[int]]):
    """Yields the batches of indices that a `WindowLoader` with the same arguments reads.

    Pass it as `DataLoader(dataset, batch_sampler=...)`. Each index carries its epoch, which is
    how `set_epoch` reaches persistent workers.
    """

    def __init__(
        self,
        dataset: ContiguousWindowDataset,
        batch_size: int,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        memory: int = MEMORY,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._schedule = Schedule(
            source_of(dataset), batch_size, shuffle, seed, drop_last, memory, rank, world_size
        )

    def __len__(self) -> int:
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass is the next epoch."""
        self._schedule.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        current = self._schedule.begin()
        for indices in current.batches():
            yield [EpochIndex(index, current.seed_and_epoch) for index in indices.tolist()]
        current.finish()
