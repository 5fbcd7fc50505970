"""One read of several windows, from sample indices to samples or to a stacked batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.collate import collate
from paimon_video.decode.engine import Engine, Next
from paimon_video.errors import DataError
from paimon_video.options import Augment
from paimon_video.plan.windows import Windows
from paimon_video.reader.augmenter import Augmenter
from paimon_video.reader.columns import DecodedColumns
from paimon_video.reader.memory import Allocate
from paimon_video.reader.request import FrameRequest, Holders, Padding, Task
from paimon_video.reader.sink import Form
from paimon_video.reader.values import read_values
from paimon_video.reader.workers import run_now
from paimon_video.table.values import is_numeric, to_numpy


@dataclass(frozen=True)
class Recipe:
    """All that a dataset's arguments have settled about its samples."""

    decoded: DecodedColumns
    windows: Windows
    output: Form
    frame_metadata: bool
    augment: Augment | None
    pad_values: dict[str, Any]
    transforms: dict[str, Callable[[Any], Any]]
    adapter: Callable[[dict[str, Any]], Any] | None
    blob_parallelism: int
    task_texts: dict[int, str] | None


class Batch:
    """Run all `tasks`, in any threads, and then call `result`.

    Args:
        allocate: with it, the result is one dict of `[B, T, ...]` tensors, not a list of samples.
    """

    def __init__(
        self,
        recipe: Recipe,
        indices: NDArray[np.int64],
        seed: int,
        epoch: int,
        allocate: Allocate | None = None,
    ) -> None:
        self._recipe, self._stacked = recipe, allocate is not None
        self._augmenter = (
            Augmenter(recipe.augment, indices, seed, epoch) if recipe.augment else None
        )
        self._anchors = recipe.windows.anchors(indices)
        self._positions = {
            name: recipe.windows.positions(self._anchors, name)
            for name in recipe.windows.shape.offsets
        }
        self._requests = {
            name: FrameRequest(
                recipe.decoded,
                name,
                self._positions[name][0],
                self._form(name),
                self._padding(name),
                allocate,
                self._augmenter,
            )
            for name in recipe.decoded.options
        }

    def tasks(
        self, engine: Engine, *, in_order: bool, pieces: int = 1, tracks: Holders | None = None
    ) -> Iterator[Task]:
        """Yield the decoding work. `in_order` says that the next batch goes on from this one."""
        shape = self._recipe.windows.shape
        for name, request in self._requests.items():
            span = max(shape.offsets[name]) - min(shape.offsets[name]) + 1
            after = Next(True, max(span - shape.stride, 0)) if in_order else Next()
            yield from request.tasks(engine, after, pieces, tracks)

    def read(self, in_order: bool = False) -> Any:
        """Do it all now."""
        decoded = self._recipe.decoded
        engine = decoded.engine.get()
        run_now(lambda n: self.tasks(engine, in_order=in_order, pieces=n), decoded.index.is_remote)
        return self.result()

    def result(self) -> Any:
        recipe = self._recipe
        fields = self._fields()
        for name, transform in recipe.transforms.items():
            fields[name] = [transform(window) for window in fields[name]]
        if self._stacked and recipe.adapter is None:
            return {
                name: collate(values, name) if name in recipe.transforms else _as_tensor(values)
                for name, values in fields.items()
            }
        rows = zip(*map(_by_sample, fields.values()), strict=True)
        samples = [dict(zip(fields, row, strict=True)) for row in rows]
        if recipe.adapter is not None:
            samples = [recipe.adapter(sample) for sample in samples]
        return collate(samples, "the adapter's result") if self._stacked else samples

    def _form(self, column: str) -> Form:
        """The user's own functions get the dataset's form, also under a loader."""
        recipe = self._recipe
        # Given a list of frames, a torchvision transform would change only the first.
        if type(recipe.transforms.get(column)).__module__.startswith("torchvision."):
            return "tensors"
        is_final = self._stacked and recipe.adapter is None and column not in recipe.transforms
        return "batch" if is_final else recipe.output

    def _padding(self, column: str) -> Padding | None:
        if column not in self._recipe.pad_values:
            return None
        return Padding(self._positions[column][1], self._recipe.pad_values[column])

    def _fields(self) -> dict[str, Any]:
        """Return every field of the samples, each with the sample as its first axis."""
        recipe, anchors = self._recipe, self._anchors
        index, window_size = recipe.decoded.index, recipe.windows.shape.window_size
        groups = index.sequences.keys.take(anchors.sequences)
        fields: dict[str, Any] = {
            index.group_key: to_numpy(groups) if is_numeric(groups.type) else groups.to_pylist(),
            index.order_key: index.sequences.first_orders[anchors.sequences] + anchors.steps,
        }
        if window_size is not None:
            fields["is_pad"] = recipe.windows.past_the_end(anchors, window_size)
        for name, (positions, is_pad) in self._positions.items():
            if window_size is None:
                fields[f"{name}_is_pad"] = is_pad
            request = self._requests.get(name)
            if request is None:
                form, padding = self._form(name), self._padding(name)
                fields[name] = read_values(
                    index, name, positions, form, padding, recipe.blob_parallelism
                )
                continue
            fields[name] = request.result()
            if recipe.frame_metadata:
                fields[f"{name}_frame_index"] = request.frame_numbers()
                fields[f"{name}_pts_seconds"] = request.seconds()
            if recipe.decoded.masking:
                fields[f"{name}_is_bad"] = request.is_bad
        if recipe.task_texts is not None:
            fields["task"] = self._task_texts(recipe.task_texts)
        if drawn := self._augmenter:
            fields |= {"crop_x": drawn.crop_x, "crop_y": drawn.crop_y, "flipped": drawn.flipped}
        return fields

    def _task_texts(self, texts: dict[int, str]) -> list[str]:
        index = self._recipe.decoded.index
        positions = index.sequences.starts[self._anchors.sequences] + self._anchors.steps
        numbers = index.take("task_index", positions).to_pylist()
        for number, position in zip(numbers, positions.tolist(), strict=True):
            if number not in texts:
                where = index.describe("task_index", position)
                raise DataError(f"There is no task {number}, which {where} names.")
        return [texts[number] for number in numbers]


def _as_tensor(values: Any) -> Any:
    return torch.from_numpy(values) if isinstance(values, np.ndarray) else values


def _by_sample(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    return values.tolist() if values.ndim == 1 else [torch.from_numpy(v.copy()) for v in values]
