"""Windows as a Ray dataset."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from paimon_video import checks
from paimon_video.batch import Batch, Recipe
from paimon_video.dataset import ContiguousWindowDataset
from paimon_video.errors import ArgumentTypeError
from paimon_video.ingest.spread import import_ray
from paimon_video.reader.memory import bytes_in, fresh_tensor

__all__ = ["read_windows"]

_BLOCK_BYTES = 64 << 20
_STEP = 1 << 20  # Windows that are planned at once.


def read_windows(
    dataset: ContiguousWindowDataset, *, windows_per_task: int = 1024, seed: int = 0, epoch: int = 0
) -> Any:
    """Return a `ray.data.Dataset` with a row for each window, and `[T, ...]` arrays in it.

    A task reads consecutive windows of one source video, so it decodes each frame once.

    Args:
        seed: with `epoch`, decides what the dataset's `augment` draws.
    """
    ray = import_ray()
    if not isinstance(dataset, ContiguousWindowDataset):
        raise ArgumentTypeError(f"read_windows takes a ContiguousWindowDataset, not {dataset!r}.")
    starts = _task_starts(dataset._recipe, checks.integer(windows_per_task, "windows_per_task"))
    tasks = [
        {"start": a, "stop": b} for a, b in zip(starts, [*starts[1:], len(dataset)], strict=True)
    ]
    draws = checks.integer(seed, "seed", 0), checks.integer(epoch, "epoch", 0)
    return ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
        decode_windows, batch_size=None, fn_args=(ray.put(dataset._recipe), draws)
    )


def _task_starts(recipe: Recipe, most: int) -> list[int]:
    index, windows = recipe.decoded.index, recipe.windows
    changes = {0}
    for column in recipe.decoded.options.keys() - index.images:
        for first in range(0, len(windows), _STEP):
            numbers = np.arange(max(first - 1, 0), min(first + _STEP, len(windows)))
            anchors = windows.anchors(numbers)
            videos, _ = index.locate(
                column, index.sequences.starts[anchors.sequences] + anchors.steps
            )
            shown = videos >= 0
            changes.update(numbers[shown][1:][np.diff(videos[shown]) != 0].tolist())
    bounds = [*sorted(changes), len(windows)]
    return [start for a, b in itertools.pairwise(bounds) for start in range(a, b, most)]


@functools.lru_cache(2)
def _recipe(shared: Any) -> Recipe:
    recipe: Recipe = import_ray().get(shared)
    return recipe


def decode_windows(
    tasks: dict[str, Any], shared: Any, draws: tuple[int, int]
) -> Iterator[dict[str, Any]]:
    recipe, count = _recipe(shared), 1
    for start, stop in zip(tasks["start"].tolist(), tasks["stop"].tolist(), strict=True):
        while start < stop:
            numbers = np.arange(start, min(start + count, stop))
            batch = Batch(recipe, numbers, *draws, fresh_tensor).read(in_order=True)
            if not isinstance(batch, dict):
                raise ArgumentTypeError("Ray needs an adapter that returns a dict.")
            yield {
                name: value.cpu().numpy() if isinstance(value, torch.Tensor) else value
                for name, value in batch.items()
            }
            start += len(numbers)
            count = max(1, _BLOCK_BYTES * len(numbers) // max(bytes_in(batch), 1))
