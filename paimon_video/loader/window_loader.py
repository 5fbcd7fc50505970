"""The loader."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from paimon_video.batch import Batch
from paimon_video.dataset import ContiguousWindowDataset
from paimon_video.loader import budget
from paimon_video.loader.schedule import Pass, Schedule
from paimon_video.loader.stats import Stats
from paimon_video.loader.tracks import Tracks
from paimon_video.plan.order import Shuffle
from paimon_video.process import ProcessLocal
from paimon_video.reader.memory import Recycler, bytes_in, checked_device, map_tensors, pinned
from paimon_video.reader.workers import Workers, thread_count


class WindowLoader:
    """Yields dicts of `[B, T, ...]` tensors, which threads fill ahead of the training loop.

    Each pass over it is the next epoch.

    Args:
        shuffle: False, True (uniform), or "local", which decodes each frame about once.
        threads: by default, this rank's share of the cores.
        memory: bytes for batches being filled, decoded frames and idle decoders.
        rank: with `world_size`, by default from torch.distributed.
        device: where batches arrive; on CUDA, through pinned memory.
    """

    def __init__(
        self,
        dataset: ContiguousWindowDataset,
        batch_size: int,
        *,
        shuffle: Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        threads: int | None = None,
        memory: int = budget.MEMORY,
        rank: int | None = None,
        world_size: int | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        self._schedule = Schedule(
            dataset, batch_size, shuffle, seed, drop_last, memory, rank, world_size
        )
        self.dataset, self.batch_size = dataset, self._schedule.batch_size
        self._threads = thread_count(threads)
        self._device = checked_device(device)
        self._pins = self._device is not None and self._device.type == "cuda"
        memory = self._schedule.memory
        self._batch_memory = budget.for_batches(memory, local=shuffle == "local")
        decoded = self._schedule.recipe.decoded
        self._recycler = ProcessLocal(partial(Recycler, spares=2 * len(decoded.options)))
        self._stats = ProcessLocal(partial(Stats, decoded, memory - self._batch_memory))

    def __len__(self) -> int:
        """The number of batches in a whole epoch, the same on every rank."""
        return len(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. A state just loaded for that epoch still holds."""
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return plain JSON from which any rank goes on after the batches yielded so far."""
        return self._schedule.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass yield what `state` had left of its epoch."""
        self._schedule.load_state_dict(state)

    def stats(self, *, reset: bool = False) -> dict[str, float]:
        """Return totals since the loader was built, or since the last `reset`."""
        return self._stats.get().report(reset)

    def __iter__(self) -> Iterator[Any]:
        stats, asked_at = self._stats.get(), time.perf_counter()
        stats.resume(asked_at)
        current = self._schedule.begin()
        pending: deque[tuple[int, Future[Any]]] = deque()
        with Workers(self._threads, self._schedule.recipe.decoded.index.is_remote) as workers:
            submitted = self._submit(current, stats, workers)
            pending.extend(itertools.islice(submitted, 1))
            while pending:
                samples, future = pending.popleft()
                batch = future.result()
                del future
                ahead = self._batch_memory // max(bytes_in(batch), 1)
                ahead = max(1, min(ahead, budget.MOST_BATCHES_AHEAD + self._threads // 8))
                pending.extend(itertools.islice(submitted, max(ahead - len(pending), 0)))
                if self._device is not None:
                    batch = map_tensors(
                        batch, lambda t: t.to(self._device, non_blocking=self._pins)
                    )
                current.count_consumed()
                stats.count_batch(samples, asked_at)
                yield batch
                del batch
                asked_at = time.perf_counter()
        current.finish()

    def _submit(
        self, current: Pass, stats: Stats, workers: Workers
    ) -> Iterator[tuple[int, Future[Any]]]:
        schedule, engine = self._schedule, stats.engine
        recipe, tracks = schedule.recipe, None
        if current.pieces is not None:
            room = schedule.memory - self._batch_memory
            tracks = Tracks(recipe, current.samples, current.pieces, engine, room)
        allocate = pinned if self._pins else self._recycler.get()
        for indices in current.batches():
            batch = Batch(recipe, indices, *current.seed_and_epoch, allocate)
            tasks = batch.tasks(
                engine,
                in_order=not schedule.shuffle,
                pieces=workers.threads,
                tracks=tracks.of(indices) if tracks else None,
            )
            yield len(indices), workers.submit(list(tasks), partial(self._finish, batch))

    def _finish(self, batch: Batch) -> Any:
        result = batch.result()
        if not self._pins:
            return result
        return map_tensors(result, lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)
