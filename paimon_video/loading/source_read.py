"""One source's part of a read: its rows, from jobs to the fields of finished samples."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from paimon_video.decode.augment import COLOR_FIELDS, Augmentation, draw_count
from paimon_video.decode.job import ColumnId, Job, Result
from paimon_video.decode.target import Shape, Target, Unit
from paimon_video.loading.collate import collate
from paimon_video.loading.pictures import Pictures, Types
from paimon_video.loading.routing import Route
from paimon_video.loading.source import SampleSource
from paimon_video.loading.values import Output, Padding, ValueColumn
from paimon_video.sampling.clips import SEGMENT
from paimon_video.sampling.draws import Keys
from paimon_video.table.values import is_numeric, to_numpy

# Takes a column, its frames in a window and their unit. The rest of the target is the caller's.
NewTarget = Callable[[str, int, Unit], Target]
# Gives what the user's functions of a source make of each sample.
Apply = Callable[[int, list[dict[str, Any]], Keys], list[Any]]


class SourceRead:
    """Run the `jobs`, hand their results to `settle`, and then take the `samples` batch by batch.

    Args:
        part: the source's number in its mixture.
        is_stacked: samples come as one dict of `[B, T, ...]` tensors, rather than as a list.
    """

    def __init__(
        self, source: SampleSource, part: int, keys: Keys, new_target: NewTarget, is_stacked: bool
    ) -> None:
        reader, samples, format = source
        self._reader, self._format, self._part, self._keys = reader, format, part, keys
        self._rows = rows = samples.rows(keys)
        self._is_stacked = is_stacked
        self._augmentation: Augmentation | None = None
        if format.augment is not None:
            draws = keys.uniform(draw_count(format.augment))
            self._augmentation = Augmentation(format.augment, draws, rows.spots)
        self._pictures: dict[str, Pictures] = {}
        self._values: dict[str, ValueColumn] = {}
        for name, own in rows.columns.items():
            positions, is_pad, _ = own
            output = self._output(name)
            padding = (
                Padding(is_pad, format.pad_values[name]) if name in format.pad_values else None
            )
            if name not in reader.decodes:
                self._values[name] = ValueColumn(reader.index, name, positions, output, padding)
                continue
            target = new_target(name, positions.shape[1], self._unit(output))._replace(
                augmentation=self._augmentation, is_raw=reader.decodes[name].mode == "raw"
            )
            self._pictures[name] = Pictures(
                reader, (part, name), own, padding, target, as_lists=output == "lists"
            )
        if rows.heard is not None and format.audio is not None:
            self._pictures[rows.heard.column].hear(rows.heard, format.audio)
        if segments := format.segments:
            places = rows.fields[SEGMENT][:, None]
            for name in segments.columns:
                self._values[name] = ValueColumn(segments, name, places, self._output(name), None)
        self._leading = self._key_fields() | dict(rows.fields)
        if rows.is_pad is not None:
            self._leading["is_pad"] = rows.is_pad
        self.frame_count = sum(pictures.frame_count for pictures in self._pictures.values())
        self.picture_bytes = 0  # Of the samples that were taken last.

    def _output(self, column: str) -> Output:
        """The user's own functions get the dataset's output, also under a loader."""
        functions = self._format.functions
        if functions.needs_tensor(column):
            return "tensors"
        return "batch" if self._is_stacked and not functions.sees(column) else self._format.output

    def _unit(self, output: Output) -> Unit:
        if output == "lists" and not self._is_stacked:
            return "frame"  # So that a frame that the user keeps does not keep its neighbours.
        return "batch" if output == "batch" else "window"

    def _key_fields(self) -> dict[str, Any]:
        if not self._format.keys:
            return {}
        index, anchors = self._reader.index, self._rows.anchors
        groups = index.sequences.groups(anchors)
        return {
            index.group_key: to_numpy(groups) if is_numeric(groups.type) else groups.to_pylist(),
            index.order_key: index.sequences.orders(anchors) + self._rows.anchor_frames,
        }

    def jobs(self, routes: Mapping[str, Route], workers: int) -> Iterator[tuple[int, Job]]:
        """Yield each job with its worker."""
        for name, pictures in self._pictures.items():
            yield from pictures.jobs(routes[name], workers, self._format.frame_metadata)

    def settle(self, results: Mapping[ColumnId, Result]) -> None:
        for name, pictures in self._pictures.items():
            pictures.settle(results.get((self._part, name)) or Result((self._part, name)))

    def samples(self, samples: slice, apply: Apply | None) -> Any:
        """Return those of one batch. By default, this thread runs the user's functions."""
        fields, functions = self._fields(samples), self._format.functions
        if self._is_stacked and not functions:
            return _as_tensors(fields)
        is_whole = functions.adapter is not None or not self._is_stacked
        names = [name for name in fields if is_whole or name in functions.transforms]
        rows = zip(*(_by_sample(fields[name]) for name in names), strict=True)
        given = [dict(zip(names, row, strict=True)) for row in rows]
        if apply and functions:
            results = apply(self._part, given, self._keys.part(samples))
        else:
            results = list(map(functions, given))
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
                fields[name] = self._value(name, samples)
                continue
            pictures = self._pictures[name]
            fields[name] = pictures.tensors(samples, types[name], sizes)
            sizes = self._crop_sizes(samples, types)
            if format.frame_metadata:
                fields[f"{name}_frame_index"] = pictures.frame_numbers(samples)
                fields[f"{name}_pts_seconds"] = pictures.seconds(samples)
            if self._reader.masking:
                fields[f"{name}_is_bad"] = pictures.is_bad[samples].copy()
            is_stacked = self._is_stacked and format.functions.adapter is None
            fields |= pictures.sound_fields(samples, is_stacked)
        if format.segments:
            fields |= {name: self._value(name, samples) for name in format.segments.columns}
        if format.tasks is not None:
            fields["task"] = format.tasks.at(self._reader.index, self._rows.anchors[samples])
        if self._augmentation is not None:
            fields |= _reported_draws(self._augmentation, samples, sizes)
        self.picture_bytes = _bytes_of([fields[name] for name in self._pictures])
        return fields

    def _value(self, column: str, samples: slice) -> Any:
        values = self._values[column].read(samples, self._format.blob_parallelism)
        if self._format.values_have_time:
            return values
        return values[:, 0] if isinstance(values, torch.Tensor) else [own[0] for own in values]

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


def _reported_draws(
    augmentation: Augmentation, samples: slice, sizes: list[Shape | None] | None
) -> dict[str, Any]:
    boxes = np.zeros((4, samples.stop - samples.start), np.int64)
    for place, size in enumerate(sizes or ()):
        if size is not None:
            boxes[:, place] = augmentation.box(samples.start + place, size)
    fields = {"crop_x": boxes[1].copy(), "crop_y": boxes[0].copy()}
    if augmentation.settings.scale:
        fields |= {"crop_height": boxes[2].copy(), "crop_width": boxes[3].copy()}
    fields["flipped"] = augmentation.flipped(samples)
    if augmentation.settings.color:
        fields |= zip(COLOR_FIELDS, map(np.copy, augmentation.colors(samples).T), strict=True)
    return fields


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
