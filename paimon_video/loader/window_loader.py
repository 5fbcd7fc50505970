"""The loader."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from paimon_video import checks
from paimon_video.batch import Batch
from paimon_video.dataset import ContiguousWindowDataset
from paimon_video.decode.engine import Engine
from paimon_video.errors import ArgumentError, ArgumentTypeError
from paimon_video.loader.workers import Workers, default_threads

MEMORY = 2 << 30
_MOST_BATCHES_AHEAD = 3


class WindowLoader:
    """Yields dicts of `[B, T, ...]` tensors, which threads fill ahead of the training loop."""

    def __init__(
        self,
        dataset: ContiguousWindowDataset,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        threads: int | None = None,
        memory: int = MEMORY,
    ) -> None:
        if not isinstance(dataset, ContiguousWindowDataset):
            raise ArgumentTypeError(
                f"WindowLoader reads paimon_video's ContiguousWindowDataset, not {type(dataset)}."
            )
        self.dataset = dataset
        self.batch_size = checks.integer(batch_size, "batch_size")
        self._shuffle = checks.one_of(shuffle, "shuffle", (False, True))
        self._seed = checks.integer(seed, "seed", 0)
        self._drop_last = drop_last
        self._threads = default_threads() if threads is None else checks.integer(threads, "threads")
        self._memory = checks.integer(memory, "memory")
        self._epoch = 0
        if not len(self):
            raise ArgumentError(
                f"drop_last leaves no batch of {batch_size}: there are {len(dataset)} windows."
            )

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self._drop_last)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = checks.integer(epoch, "epoch", 0)

    def __iter__(self) -> Iterator[Any]:
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, self._epoch]).shuffle(order)
        self._epoch += 1
        recipe = self.dataset._recipe
        engine = Engine(recipe.decoded.videos.get(), self._memory // 2)
        pending: deque[Future[Any]] = deque()
        submitted, ahead = 0, 1
        with Workers(self._threads) as workers:
            while submitted < len(self) or pending:
                while submitted < len(self) and len(pending) <= ahead:
                    indices = order[submitted * self.batch_size :][: self.batch_size]
                    batch = Batch(recipe, indices, stacked=True)
                    tasks = batch.tasks(engine, in_order=not self._shuffle, pieces=self._threads)
                    pending.append(workers.submit(list(tasks), batch.result))
                    submitted += 1
                result = pending.popleft().result()
                room = self._memory // 2 // max(_bytes_in(result), 1)
                ahead = min(room, _MOST_BATCHES_AHEAD)
                yield result


def _bytes_in(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_bytes_in, value.values()))
    if isinstance(value, tuple):
        return sum(map(_bytes_in, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0
