"""One read: the rows of one batch or of several, from jobs to finished samples.

Datasets, the frame reader and the loader all read rows this way, and differ only in who runs the
jobs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from paimon_video.arrays import Int64s
from paimon_video.decode.augment import DRAWS, Augmentation
from paimon_video.decode.job import Job, Result, by_column
from paimon_video.decode.target import Buffer, Shape, Target, Unit
from paimon_video.decode.worker import Holdings
from paimon_video.errors import DataError
from paimon_video.loading.buffers import Allocate, LocalBuffer, fresh_tensor
from paimon_video.loading.collate import collate
from paimon_video.loading.device import hand_over
from paimon_video.loading.pictures import Pictures, Types
from paimon_video.loading.reader import RowReader
from paimon_video.loading.routing import Route, going_on
from paimon_video.loading.source import Labels, SampleFormat, SampleSource
from paimon_video.loading.values import Output, Padding, ValueColumn
from paimon_video.runtime.pool import ThreadPool
from paimon_video.sampling.draws import Keys
from paimon_video.sampling.samples import Rows
from paimon_video.table.values import is_numeric, to_numpy

NewBuffer = Callable[[str, Unit], Buffer]  # Takes a column.
# Gives what the user's functions make of each sample.
Apply = Callable[[list[dict[str, Any]], Keys], list[Any]]


class Read:
    """Run the `jobs`, hand their results to `settle`, and then take each `batch` once.

    Args:
        keys: what the samples' random draws come from.
        batch_size: with it, a batch is one dict of `[B, T, ...]` tensors. Without it, there is one
            batch, which is a list of samples.
    """

    def __init__(
        self,
        reader: RowReader,
        format: SampleFormat,
        rows: Rows,
        keys: Keys,
        new_buffer: NewBuffer,
        batch_size: int | None,
    ) -> None:
        self._reader, self._format, self._rows, self._keys = reader, format, rows, keys
        self._is_stacked = batch_size is not None
        count = len(rows.anchors)
        size = batch_size or count
        self.batches = [slice(start, min(start + size, count)) for start in range(0, count, size)]
        self._augmentation: Augmentation | None = None
        if format.augment is not None:
            self._augmentation = Augmentation(format.augment, keys.uniform(DRAWS))
        self._buffers: list[list[Any]] = []
        self._pictures: dict[str, Pictures] = {}
        self._values: dict[str, ValueColumn] = {}
        for name, (positions, is_pad) in rows.columns.items():
            output = self._output(name)
            padding = (
                Padding(is_pad, format.pad_values[name]) if name in format.pad_values else None
            )
            if name not in reader.decodes:
                self._values[name] = ValueColumn(reader.index, name, positions, output, padding)
                continue
            target = self._target(name, output, size, new_buffer)
            self._pictures[name] = Pictures(
                reader, name, positions, padding, target, as_lists=output == "lists"
            )
        self._leading = self._key_fields()
        if rows.is_pad is not None:
            self._leading["is_pad"] = rows.is_pad
        self._tasks = []
        if format.tasks is not None:
            self._tasks = reader.index.take(format.tasks.column, rows.anchors).to_pylist()
        self.frame_count = sum(pictures.frame_count for pictures in self._pictures.values())
        self.picture_bytes = 0  # Of the first batch, once it is taken.

    def _output(self, column: str) -> Output:
        """The user's own functions get the dataset's output, also under a loader."""
        functions = self._format.functions
        if functions.needs_tensor(column):
            return "tensors"
        return "batch" if self._is_stacked and not functions.sees(column) else self._format.output

    def _target(
        self, column: str, output: Output, batch_size: int, new_buffer: NewBuffer
    ) -> Target:
        unit: Unit = "batch" if output == "batch" else "window"
        if output == "lists" and not self._is_stacked:
            unit = "frame"  # So that a frame that the user keeps does not keep its neighbours.
        buffers = [new_buffer(column, unit) for _ in self.batches]
        self._buffers.append(buffers)
        count, length = self._rows.columns[column].positions.shape
        augmentation, is_raw = self._augmentation, self._reader.decodes[column].mode == "raw"
        normalizes = augmentation is not None and augmentation.normalizes and not is_raw
        return Target(buffers, count, batch_size, length, unit, augmentation, normalizes)

    def _key_fields(self) -> dict[str, Any]:
        if not self._format.keys:
            return {}
        index, anchors = self._reader.index, self._rows.anchors
        groups = index.sequences.groups(anchors)
        return {
            index.group_key: to_numpy(groups) if is_numeric(groups.type) else groups.to_pylist(),
            index.order_key: index.sequences.orders(anchors),
        }

    def jobs(self, routes: Mapping[str, Route], workers: int = 1) -> dict[int, list[Job]]:
        """Return the jobs of each worker that has any."""
        jobs = defaultdict(list)
        for name, pictures in self._pictures.items():
            for worker, job in pictures.jobs(routes[name], workers, self._format.frame_metadata):
                jobs[worker].append(job)
        return jobs

    def settle(self, results: Iterable[Result]) -> None:
        merged = by_column(results)
        for name, pictures in self._pictures.items():
            pictures.settle(merged.get(name) or Result(name))

    def batch(self, number: int, apply: Apply | None = None) -> Any:
        """Return a finished batch. By default, this thread runs the user's functions."""
        batch = self._finished(self.batches[number], apply)
        for buffers in self._buffers:
            buffers[number].hand_over()
            buffers[number] = None  # Its memory can be reused once the user lets go of it.
        return batch

    def _finished(self, samples: slice, apply: Apply | None) -> Any:
        fields, functions = self._fields(samples), self._format.functions
        if self._is_stacked and not functions:
            return _as_tensors(fields)
        is_whole = functions.adapter is not None or not self._is_stacked
        names = [name for name in fields if is_whole or name in functions.transforms]
        rows = zip(*(_by_sample(fields[name]) for name in names), strict=True)
        given = [dict(zip(names, row, strict=True)) for row in rows]
        results = apply(given, self._keys.part(samples)) if apply else list(map(functions, given))
        if not self._is_stacked:
            return results
        stacked = collate(results, "the adapter's result")
        return stacked if is_whole else _as_tensors(fields) | stacked

    def _fields(self, samples: slice) -> dict[str, Any]:
        """Return every field of the samples, each with the sample as its first axis."""
        format = self._format
        fields = {name: values[samples].copy() for name, values in self._leading.items()}
        types = {name: pictures.types(samples) for name, pictures in self._pictures.items()}
        sizes = self._crop_sizes(samples, types)
        for name, rows in self._rows.columns.items():
            if self._rows.marks_each:
                fields[f"{name}_is_pad"] = rows.is_pad[samples].copy()
            if name in self._values:
                fields[name] = self._values[name].read(samples, format.blob_parallelism)
                continue
            pictures = self._pictures[name]
            fields[name] = pictures.tensors(samples, types[name], sizes)
            sizes = self._crop_sizes(samples, types)
            if format.frame_metadata:
                fields[f"{name}_frame_index"] = pictures.frame_numbers(samples)
                fields[f"{name}_pts_seconds"] = pictures.seconds(samples)
            if self._reader.masking:
                fields[f"{name}_is_bad"] = pictures.is_bad[samples].copy()
        if format.tasks is not None:
            fields["task"] = self._task_texts(samples, format.tasks)
        if self._augmentation is not None:
            fields |= _reported_draws(self._augmentation, samples, sizes)
        if not samples.start:
            self.picture_bytes = _bytes_of([fields[name] for name in self._pictures])
        return fields

    def _crop_sizes(self, samples: slice, types: dict[str, Types]) -> list[Shape | None] | None:
        """With a crop, return the (height, width) that all of a sample's columns must have."""
        if self._augmentation is None or self._augmentation.crop is None:
            return None
        sizes: list[Shape | None] = [None] * (samples.stop - samples.start)
        for name, kinds in types.items():
            for place, kind in enumerate(kinds):
                if kind is None:
                    continue
                if sizes[place] not in (None, size := kind[0][1:]):
                    what = f"{sizes[place]} and {size}, which share one crop"
                    raise self._pictures[name].mismatch(what, samples.start + place)
                sizes[place] = size
        return sizes

    def _task_texts(self, samples: slice, tasks: Labels) -> list[str]:
        numbers = self._tasks[samples]
        if unknown := set(numbers) - tasks.texts.keys():
            place = min(map(numbers.index, unknown))
            position = self._rows.anchors.item(samples.start + place)
            where = self._reader.index.describe(tasks.column, position)
            raise DataError(f"There is no task {numbers[place]}, which {where} names.")
        return [tasks.texts[number] for number in numbers]


def _reported_draws(
    augmentation: Augmentation, samples: slice, sizes: list[Shape | None] | None
) -> dict[str, Any]:
    corners = np.zeros((2, samples.stop - samples.start), np.int64)
    for place, size in enumerate(sizes or ()):
        if size is not None:
            corners[:, place] = augmentation.corner(samples.start + place, size)
    flipped = augmentation.flipped[samples].copy()
    return {"crop_x": corners[1].copy(), "crop_y": corners[0].copy(), "flipped": flipped}


def _bytes_of(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_bytes_of, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _as_tensors(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: torch.from_numpy(values) if isinstance(values, np.ndarray) else values
        for name, values in fields.items()
    }


def _by_sample(values: Any) -> Any:
    if not isinstance(values, np.ndarray):
        return values
    return values.tolist() if values.ndim == 1 else [torch.from_numpy(v.copy()) for v in values]


def read_samples(
    source: SampleSource,
    keys: Keys,
    *,
    in_order: bool = False,
    stacked: bool = False,
    allocate: Mapping[str, Allocate] | None = None,
) -> Any:
    """Read some of a dataset's samples now, on one core of this process.

    Args:
        in_order: the next call goes on from this one.
        stacked: return one dict of `[B, T, ...]` tensors rather than a list.
        allocate: for each decoded column, where a stacked tensor's memory comes from.
    """
    reader, samples, format = source
    routes = {name: going_on(samples, name) if in_order else Route() for name in reader.decodes}
    return _read_now(reader, format, samples.rows(*keys), keys, routes, stacked, allocate or {})


def read_rows(
    reader: RowReader, columns: list[str], positions: Int64s, follows: bool | None = None
) -> dict[str, Any]:
    """Read rows now, as `{column: [len(positions), ...]}`. `follows` is as in a `Request`."""
    rows, routes = Rows.single(positions, columns), dict.fromkeys(columns, Route(follows=follows))
    return without_time(_read_now(reader, SampleFormat(), rows, Keys(positions), routes, True, {}))


def without_time(batch: dict[str, Any]) -> dict[str, Any]:
    """Take a batch whose samples are single rows."""
    return {
        name: values[:, 0] if isinstance(values, torch.Tensor) else [row for (row,) in values]
        for name, values in batch.items()
    }


def _read_now(
    reader: RowReader,
    format: SampleFormat,
    rows: Rows,
    keys: Keys,
    routes: Mapping[str, Route],
    stacked: bool,
    allocate: Mapping[str, Allocate],
) -> Any:
    def new_buffer(column: str, unit: Unit) -> Buffer:
        return LocalBuffer(allocate.get(column, fresh_tensor), reader.decodes[column].device)

    read = Read(reader, format, rows, keys, new_buffer, len(rows.anchors) if stacked else None)
    jobs, worker = read.jobs(routes).get(0, []), reader.worker()
    if reader.index.is_remote:
        with ThreadPool(1, remote=True) as pool:
            tasks = [task for job in jobs for task in worker.tasks(job, Holdings(), pool.threads)]
            read.settle(pool.submit(tasks).result())
    else:
        read.settle(task.run() for job in jobs for task in worker.tasks(job, Holdings()))
    return hand_over(read.batch(0), reader.decodes.values())
