"""One rank's way through the epochs. The loader and the sampler both follow it."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch.distributed

from paimon_video import checks
from paimon_video.dataset import ContiguousWindowDataset
from paimon_video.errors import ArgumentError, ArgumentTypeError
from paimon_video.loader import budget, state
from paimon_video.loader.state import Position
from paimon_video.plan.lanes import Int64s
from paimon_video.plan.order import EpochOrder, Shuffle, Stage, samples_per_rank


class Pass:
    """The batches that are left of one epoch."""

    def __init__(self, position: Position, order: EpochOrder, rank: int) -> None:
        self._position = position
        self.seed_and_epoch = position.seed, position.epoch
        stage = position.stages[-1]
        self._batch_size = stage.batch_size
        samples, self.pieces = order.share(position.stages, rank)
        self.samples = samples[stage.batches * stage.batch_size :]

    def batches(self) -> Iterator[Int64s]:
        for start in range(0, len(self.samples), self._batch_size):
            yield self.samples[start : start + self._batch_size].astype(np.int64)

    def count_consumed(self) -> None:
        stages = self._position.stages
        stages[-1] = stages[-1]._replace(batches=stages[-1].batches + 1)

    def finish(self) -> None:
        self._position.epoch += 1
        self._position.stages = []


class Schedule:
    def __init__(
        self,
        dataset: ContiguousWindowDataset,
        batch_size: int,
        shuffle: Shuffle,
        seed: int,
        drop_last: bool,
        memory: int,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        if not isinstance(dataset, ContiguousWindowDataset):
            raise ArgumentTypeError(
                f"The dataset must be paimon_video's ContiguousWindowDataset, not {type(dataset)}. "
                "To read a part of a table, filter the query."
            )
        self.recipe = dataset._recipe
        self.batch_size = checks.integer(batch_size, "batch_size")
        checks.one_of(shuffle, "shuffle", (False, True, "local"))
        self.shuffle: Shuffle = "local" if shuffle == "local" else bool(shuffle)
        self.memory = checks.byte_count(memory, "memory", 1)
        self._drop_last = bool(drop_last)
        self._rank = None if rank is None else checks.integer(rank, "rank", 0)
        self._world_size = None if world_size is None else checks.integer(world_size, "world_size")
        self._position = Position(checks.integer(seed, "seed", 0), 0)
        self._is_begun = False  # Whether a pass has taken the position for its own.
        if not len(self):
            raise ArgumentError(
                f"drop_last leaves no batch of {batch_size}: there are {len(dataset)} windows "
                f"for {self._ranks()[1]} ranks."
            )

    def __len__(self) -> int:
        total, world_size = len(self.recipe.windows), self._ranks()[1]
        size = samples_per_rank(total, world_size, self.batch_size, self._drop_last)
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

    def set_epoch(self, epoch: int) -> None:
        epoch = checks.integer(epoch, "epoch", 0)
        # A training loop calls this at the top of each epoch, also of one that was just resumed.
        if self._is_begun or epoch != self._position.epoch:
            self._position, self._is_begun = Position(self._position.seed, epoch), False

    def begin(self) -> Pass:
        position = self._position
        if self._is_begun and position.stages:  # The pass before was left early.
            position = self._position = Position(position.seed, position.epoch + 1)
        rank, world_size = self._ranks()
        sizes = world_size, self.batch_size, self._drop_last
        if not position.stages or position.stages[-1][:3] != sizes:
            lanes = None
            if self.shuffle == "local":
                lanes = budget.lanes_for(self.recipe, world_size, self.batch_size, self.memory)
            position.stages.append(Stage(*sizes, lanes))
        self._is_begun = True
        order = EpochOrder(self.recipe.windows.ends, self.shuffle, position.seed, position.epoch)
        return Pass(position, order, rank)

    @functools.cached_property
    def _identity(self) -> dict[str, Any]:
        return state.identity(self.recipe)

    def state_dict(self) -> dict[str, Any]:
        return state.save(self._position, self.shuffle, self._identity)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._position, self._is_begun = state.load(saved, self.shuffle, self._identity), False
