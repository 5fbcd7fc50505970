"""Windows of consecutive rows as a map-style torch dataset."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from torch.utils.data import Dataset

from paimon_video import checks
from paimon_video.datasets import notebook
from paimon_video.datasets.spacing import check_spacing
from paimon_video.decode.cache.store import FrameCache
from paimon_video.errors import ArgumentError, ArgumentTypeError, DataError, OutOfRangeError
from paimon_video.lerobot.hints import TASK_COLUMN, rate_of, select_features
from paimon_video.lerobot.metadata import Companions
from paimon_video.loading.functions import Functions
from paimon_video.loading.read import read_samples
from paimon_video.loading.reader import DECODER_MEMORY, MAX_OPEN_FILES, RowReader
from paimon_video.loading.source import BLOB_PARALLELISM, Labels, SampleFormat, SampleSource
from paimon_video.options import Augment
from paimon_video.sampling.draws import Keys
from paimon_video.sampling.offsets import WindowShape, window_shape
from paimon_video.sampling.windows import Windows
from paimon_video.storage.paths import AllowedPaths
from paimon_video.table.index import FrameIndex
from paimon_video.table.location import Options
from paimon_video.table.query import Query, Source
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY, DecodeArgument
from paimon_video.table.times import TIME_COLUMN, has_times

logger = logging.getLogger("paimon_video")

Boundary = Literal["drop", "pad", "error"]


class EpochIndex(int):
    """A sample's index that also tells a DataLoader worker the seed and the epoch."""

    seed_and_epoch: tuple[int, int]

    def __new__(cls, index: int, seed_and_epoch: tuple[int, int] = (0, 0)) -> Self:
        self = super().__new__(cls, index)
        self.seed_and_epoch = seed_and_epoch
        return self


class ContiguousWindowDataset(Dataset[Any]):
    """Samples of consecutive rows from one snapshot of a table, with video decoded.

    It takes the arguments of pypaimon's class of the same name and, on a table without video,
    returns equal samples. docs/reading.md describes every argument.

    Args:
        source: a location, a pypaimon table, or a `table.scan()` query.
        window_size: this many rows from the anchor on, for all but `anchor_columns`.
        frame_offsets: or, for each column, the rows relative to the anchor.
        delta_timestamps: or the same in seconds, with `fps`. A LeRobot table knows its own.
            They are checked against the table's `timestamp` column, or an expanded video's times.
        tolerance_s: how far a row may be from its time. By default, under half a row's time.
        stride: rows from one anchor to the next.
        boundary: what happens to a window that passes an end of its episode.
        decode: a `Decode` for all video columns, or one for each.
        output: a list for each column, or one `[T, ...]` tensor.
        frame_metadata: add `<column>_frame_index` and `<column>_pts_seconds`.
        gaps: "split" makes each unbroken run of `order_key` a sequence of its own.
        expand: a column with a whole video, its path or an array of images in each row.
            Each row becomes an episode.
        augment: a random crop and flip, normalization and layout.
        cache: keeps decoded frames on local disk.
        on_error: "mask" gives zeros and `<column>_is_bad` for a frame that does not decode.
        task: add the text of the anchor's task, on a table that was imported from LeRobot.
        allowed_paths: the folders and URIs, besides the table's own, that its rows may name.
        options: the catalog's options, if `source` is a location.
        decoder_memory: bytes of idle decoders that each process keeps.
        max_open_files: files that each process keeps open.
        query: pypaimon's name for `source`.
    """

    def __init__(
        self,
        source: Source | None = None,
        *,
        window_size: int | None = None,
        columns: str | Iterable[str] | None = None,
        anchor_columns: str | Iterable[str] | None = None,
        group_key: str = GROUP_KEY,
        order_key: str = ORDER_KEY,
        stride: int = 1,
        tail: Boundary | None = None,
        column_transforms: Mapping[str, Callable[[Any], Any]] | None = None,
        pad_values: Mapping[str, Any] | None = None,
        adapter: Callable[[dict[str, Any]], Any] | None = None,
        blob_parallelism: int = BLOB_PARALLELISM,
        frame_offsets: Mapping[str, Iterable[int]] | None = None,
        delta_timestamps: Mapping[str, Iterable[float]] | None = None,
        fps: float | None = None,
        tolerance_s: float | None = None,
        boundary: Boundary | None = None,
        decode: DecodeArgument = None,
        output: Literal["lists", "tensors"] = "lists",
        frame_metadata: bool = False,
        gaps: Literal["error", "split"] = "error",
        expand: str | None = None,
        augment: Augment | None = None,
        cache: FrameCache | None = None,
        on_error: Literal["raise", "mask"] = "raise",
        task: bool = False,
        allowed_paths: AllowedPaths = None,
        options: Options = None,
        decoder_memory: int = DECODER_MEMORY,
        max_open_files: int = MAX_OPEN_FILES,
        query: Source | None = None,
    ) -> None:
        if (source is None) == (query is None):
            raise ArgumentTypeError("Give the table or query to read once, as the first argument.")
        scan = Query.of(query if source is None else source, options)
        self.group_key, self.order_key = group_key, order_key
        selection = select_features(
            scan, columns, group_key, order_key, decode, expand, allowed_paths
        )
        self.columns = selection.columns
        if delta_timestamps is not None and fps is None:
            fps = rate_of(scan)
        if task:
            Companions.needed_for("task=True", scan)
            selection = replace(selection, extra=(TASK_COLUMN,))
        if delta_timestamps is not None and has_times(scan, expand):
            selection = replace(selection, extra=(*selection.extra, TIME_COLUMN))
        shape = window_shape(
            self.columns,
            window_size=window_size,
            anchor_columns=anchor_columns,
            frame_offsets=frame_offsets,
            delta_timestamps=delta_timestamps,
            fps=fps,
            tolerance_s=tolerance_s,
            stride=stride,
            tail=tail,
            boundary=boundary,
        )
        self.frame_offsets, self.window_size = shape.offsets, shape.window_size
        self.stride, self.boundary = shape.stride, shape.boundary
        if not isinstance(augment, Augment | None):
            raise ArgumentTypeError(f"augment must be an Augment, not {augment!r}.")
        if augment is not None and not selection.decodes:
            raise ArgumentError(
                f"augment has nothing to work on: none of {self.columns} is decoded."
            )
        self._check_added_names(
            selection.decodes, frame_metadata, on_error == "mask", augment, task
        )
        transforms = checks.column_mapping(column_transforms, self.columns, "column_transforms")
        for function in (*transforms.values(), *(() if adapter is None else (adapter,))):
            if not callable(function):
                raise ArgumentTypeError(
                    f"column_transforms and adapter take callables, not {function!r}."
                )
        pad_values = checks.column_mapping(pad_values, self.columns, "pad_values")
        checks.one_of(output, "output", ("lists", "tensors"))
        sees_frames = adapter is not None or transforms.keys() & selection.decodes
        if augment and augment.layout == "CTHW" and output == "lists" and sees_frames:
            raise ArgumentError(
                "With layout='CTHW', column_transforms and adapter need output='tensors': "
                "a list of frames has time first."
            )
        checks.one_of(gaps, "gaps", ("error", "split"))
        blob_parallelism = checks.integer(blob_parallelism, "blob_parallelism")

        reader = RowReader(selection, gaps, on_error, cache, decoder_memory, max_open_files)
        if delta_timestamps is not None and fps is not None:
            check_spacing(reader, shape, fps, tolerance_s)
        is_raw = {name: each.mode == "raw" for name, each in reader.decodes.items()}
        self.snapshot_id, tasks = reader.index.snapshot_id, None
        if task:
            tasks = Labels(
                TASK_COLUMN, Companions(scan.table, reader.index.snapshot).labels("task")
            )
        format = SampleFormat(
            output=output,
            keys=True,
            frame_metadata=frame_metadata,
            augment=augment,
            pad_values=pad_values,
            functions=Functions(transforms, adapter, is_raw),
            blob_parallelism=blob_parallelism,
            tasks=tasks,
        )
        self._source = SampleSource(reader, _windows(reader.index, shape), format)
        self._next_index = self._epoch = 0

    @classmethod
    def from_query(cls, query: Source, **arguments: Any) -> Self:
        return cls(query, **arguments)

    def set_epoch(self, epoch: int) -> None:
        """Choose what `augment` draws for plain indices. A loader or sampler has its own epoch."""
        self._epoch = checks.integer(epoch, "epoch", 0)

    def __len__(self) -> int:
        return len(self._source.samples)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self.__getitems__(range(*index.indices(len(self))))
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """Read several samples, decoding once what they share."""
        indices = list(indices)
        numbers = [checked_index(index, len(self)) for index in indices]
        if not numbers:
            return []
        in_order = numbers == list(range(self._next_index, self._next_index + len(numbers)))
        self._next_index = numbers[-1] + 1
        seed, epoch = getattr(indices[0], "seed_and_epoch", (0, self._epoch))
        keys = Keys(np.array(numbers), seed, epoch)
        samples: list[Any] = read_samples(self._source, keys, in_order=in_order)
        return samples

    def __repr__(self) -> str:
        return (
            f"<ContiguousWindowDataset: {len(self)} windows of {self.columns} from "
            f"{self._source.reader.index.name} at snapshot {self.snapshot_id}>"
        )

    def _repr_html_(self) -> str:
        return notebook.summary(self._source)

    def _check_added_names(
        self,
        decoded: Iterable[str],
        metadata: bool,
        masking: bool,
        augment: Augment | None,
        task: bool,
    ) -> None:
        suffixes = ["_frame_index", "_pts_seconds"] * bool(metadata) + ["_is_bad"] * masking
        added = {name + suffix for name in decoded for suffix in suffixes}
        added |= {"is_pad"} if self.window_size else {f"{name}_is_pad" for name in self.columns}
        added |= {"crop_x", "crop_y", "flipped"} if augment else set()
        added |= {"task"} if task else set()
        taken: Sequence[str] = [*self.columns, self.group_key, self.order_key]
        if clashes := sorted(added.intersection(taken)):
            raise ArgumentError(
                f"The columns {clashes} conflict with fields that each sample gains. "
                "Leave them out of columns=."
            )


def source_of(dataset: ContiguousWindowDataset) -> SampleSource:
    """Return what the engine reads a dataset through. Loaders and integrations start here."""
    if not isinstance(dataset, ContiguousWindowDataset):
        raise ArgumentTypeError(
            f"The dataset must be paimon_video's ContiguousWindowDataset, not {type(dataset)}. "
            "To read a part of a table, filter the query."
        )
    return dataset._source


def checked_index(index: Any, count: int) -> int:
    """Return the number of one of `count` windows. A negative index counts from the end."""
    number = checks.as_integer(index)
    if number is None:
        raise ArgumentTypeError(f"A window's index is an integer, not {index!r}.")
    if not -count <= number < count:
        raise OutOfRangeError(f"Window {number} is out of range: there are {count}.")
    return number % count


def _windows(index: FrameIndex, shape: WindowShape) -> Windows:
    sequences = index.sequences
    windows = Windows(shape, sequences.starts, sequences.lengths)
    low, high = shape.reach
    if shape.boundary == "error" and (position := windows.first_incomplete()) is not None:
        group, order = sequences.identify(position)
        raise DataError(
            f"{index.group_key} {group!r} of {index.name} has an incomplete window at "
            f"{index.order_key} {order}: the offsets reach from {low} to {high}. "
            "Pass boundary='drop' or 'pad'."
        )
    if not len(windows):
        raise DataError(
            f"No window fits in {index.name}: a window needs {max(high, 0) - min(low, 0) + 1} rows "
            f"(anchors every {shape.stride}), and the longest episode has "
            f"{sequences.lengths.max()}. Shorten the window, or pass boundary='pad'."
        )
    if len(short := np.flatnonzero(windows.counts == 0)):
        logger.warning(
            "%d of %d episodes of %s give no sample, as a window needs %d rows. %s %r has %d. "
            "Pass boundary='pad' to keep them.",
            *(len(short), len(windows.counts), index.name, max(high, 0) - min(low, 0) + 1),
            *(index.group_key, sequences.keys[short[0]].as_py(), sequences.lengths[short[0]]),
        )
    return windows
