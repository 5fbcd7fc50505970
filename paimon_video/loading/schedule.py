"""One rank's way through the epochs. The loader and the sampler both follow it."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed

from paimon_video import checks
from paimon_video.arrays import Int64s
from paimon_video.errors import ArgumentError
from paimon_video.loading import budget, state
from paimon_video.loading.epochs import Epochs, Progress
from paimon_video.loading.routing import InLanes, InOrder, Router, Scattered
from paimon_video.loading.source import SampleSource
from paimon_video.runtime.pool import thread_count
from paimon_video.sampling.lanes import ColumnCost, Lanes, cut_cost, mixing, plan_lanes, with_gaps
from paimon_video.sampling.order import EpochOrder, Shuffle, Stage, samples_per_rank

_WASTE_IN_ORDER = 1 / 16  # The share of decoding that may go on cuts, so that all cores work.
_POOR_MIXING = 0.6  # Of the episodes in a batch of a uniform shuffle.

logger = logging.getLogger("paimon_video")


class Pass:
    """The batches that are left of one epoch."""

    def __init__(self, progress: Progress, order: EpochOrder, rank: int) -> None:
        self.progress, position = progress, progress.position
        self.seed_and_epoch = position.seed, position.epoch
        stage = position.stages[-1]
        self._batch_size = stage.batch_size
        samples, self.starts = order.share(position.stages, rank)
        self.samples = samples[stage.batches * stage.batch_size :]

    def batches(self) -> Iterator[Int64s]:
        for start in range(0, len(self.samples), self._batch_size):
            yield self.samples[start : start + self._batch_size].astype(np.int64)


class Schedule:
    def __init__(
        self,
        source: SampleSource,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        memory: int,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        self.source = source
        self.batch_size = checks.integer(batch_size, "batch_size")
        checks.one_of(shuffle, "shuffle", (False, True, "local"))
        self.shuffle: Shuffle = "local" if shuffle == "local" else bool(shuffle)
        self.memory = checks.byte_count(memory, "memory", 1)
        self.drop_last = bool(drop_last)
        self._rank = None if rank is None else checks.integer(rank, "rank", 0)
        self._world_size = None if world_size is None else checks.integer(world_size, "world_size")
        self.epochs = Epochs(checks.integer(seed, "seed", 0))
        self._has_warned = False
        if not len(self):
            raise ArgumentError(
                f"drop_last leaves no batch of {batch_size}: there are {len(source.samples)} "
                f"windows for {self._ranks()[1]} ranks."
            )

    def __len__(self) -> int:
        total, world_size = len(self.source.samples), self._ranks()[1]
        size = samples_per_rank(total, world_size, self.batch_size, self.drop_last)
        return -(-size // self.batch_size)

    def _ranks(self) -> tuple[int, int]:
        """Looked up each time, since the process group may be set up after the loader."""
        rank, world_size = self._rank, self._world_size
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            world_size = world_size or torch.distributed.get_world_size()
            rank = torch.distributed.get_rank() if rank is None and world_size > 1 else rank
        world_size = world_size or 1
        if (rank is None and world_size > 1) or (rank or 0) >= world_size:
            raise ArgumentError(
                f"rank must be from 0 to world_size - 1 = {world_size - 1}, not {rank}."
            )
        return rank or 0, world_size

    def leave_ranks_to(self, sharder: str) -> None:
        """Give every rank the whole epoch, since `sharder` deals its batches out."""
        if (self._world_size or 1) > 1:
            raise ArgumentError(
                f"{sharder} deals this sampler's batches out to the ranks, so with world_size="
                f"{self._world_size} most samples would be lost. Drop rank= and world_size=."
            )
        self._rank, self._world_size = 0, 1

    def set_epoch(self, epoch: int) -> None:
        self.epochs.set_epoch(checks.integer(epoch, "epoch", 0))

    @contextlib.contextmanager
    def next_pass(self) -> Iterator[Pass]:
        """The pass counts as finished unless an exception, such as `GeneratorExit`, ends it."""
        rank, world_size = self._ranks()
        sizes, lanes = (world_size, self.batch_size, self.drop_last), self._lanes(world_size)
        progress = self.epochs.begin()
        try:
            position = progress.position
            if not position.stages or position.stages[-1][:3] != sizes:
                position.stages.append(Stage(*sizes, lanes))
            counts = self.source.samples.counts
            order = EpochOrder(np.cumsum(counts), self.shuffle, position.seed, position.epoch)
            current = Pass(progress, order, rank)
            if current.starts is not None and len(current.samples):
                self._check_mixing(current.samples)
            yield current
            self.epochs.finish(progress)
        finally:
            self.epochs.end(progress)

    def router(self, current: Pass, cores: int) -> Router:
        """Return how the work of a pass is dealt out."""
        source = self.source
        if current.starts is not None:
            gaps = {name: cost.gap for name, cost in self._costs.items()}
            return InLanes(source, current.samples, current.starts, gaps, current.seed_and_epoch)
        if self.shuffle:
            return Scattered(list(source.reader.decodes))
        threads = thread_count(cores, source.reader.index.is_remote)
        if threads == 1:
            return InOrder(source, len(source.samples))
        cheap = math.ceil(cut_cost(self._costs, source.samples.stride) / _WASTE_IN_ORDER)
        return InOrder(source, max(cheap, self.batch_size // threads))

    @functools.cached_property
    def _costs(self) -> dict[str, ColumnCost]:
        costs = budget.column_costs(self.source)
        if self.shuffle != "local":
            return costs
        room = budget.for_lanes(self.source, costs, self.batch_size, self.memory)
        return with_gaps(costs, self.source.samples.stride, self.batch_size, room)

    def _lanes(self, world_size: int) -> Lanes | None:
        """Return the local shuffle's layout, or None if there is none or nothing to decode."""
        if self.shuffle != "local" or not self._costs:
            return None
        samples, batch = self.source.samples, self.batch_size
        room = budget.for_lanes(self.source, self._costs, batch, self.memory)
        return plan_lanes(self._costs, samples.stride, samples.counts, world_size, batch, room)

    def _check_mixing(self, order: Int64s) -> None:
        if self._has_warned:
            return
        found, uniform = mixing(order, self.source.samples.counts, self.batch_size)
        if found < _POOR_MIXING * uniform:
            self._has_warned = True
            logger.warning(
                "shuffle='local' mixes poorly here: a batch draws on %.1f episodes, where "
                "shuffle=True would give %.1f. Raise memory=, shrink the frames with "
                "Decode(size=...), or use shuffle=True with a FrameCache.",
                *(found, uniform),
            )

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return state.identity(self.source)

    def state_dict(self) -> dict[str, Any]:
        return state.save(self.epochs.shown, self.shuffle, self._identity)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.epochs.choose(state.load(saved, self.shuffle, self._identity))
