"""The frames of one column that one batch needs, split into tasks that threads can share."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.decode.engine import Engine, Next, Outcome, runs
from paimon_video.errors import ArgumentError, DataError, DecodeError, StorageError
from paimon_video.reader.augmenter import Augmenter, MismatchError
from paimon_video.reader.columns import DecodedColumns
from paimon_video.reader.memory import Allocate
from paimon_video.reader.sink import Form, PictureType, Sink
from paimon_video.table.cells import NULL

Task = Callable[[], None]
Slots = list[tuple[int, int]]


class Holder(Protocol):
    """Keeps the pictures of one video from batch to batch."""

    def pictures(self, wanted: Mapping[int, int]) -> Iterator[tuple[int, Outcome]]: ...


Holders = Sequence[Mapping[tuple[str, int], Holder]]  # For each sample, by column and video.


class Padding(NamedTuple):
    """The `[B, T]` slots that get `value` rather than a row's."""

    where: NDArray[np.bool_]
    value: Any


class FrameRequest:
    """Run all `tasks`, in any threads, and then call `result`."""

    def __init__(
        self,
        columns: DecodedColumns,
        column: str,
        positions: NDArray[np.int64],
        form: Form,
        padding: Padding | None = None,
        allocate: Allocate | None = None,
        augmenter: Augmenter | None = None,
    ) -> None:
        self._columns, self._column, self._form = columns, column, form
        self._positions, self._padding, self._augmenter = positions, padding, augmenter
        self._sources = columns.index.cells[column].videos
        self._sink = Sink(positions.shape, form, columns.options[column], allocate, augmenter)
        self._videos, frames = columns.index.locate(column, positions)
        read = np.ones(positions.shape, bool) if padding is None else ~padding.where
        self._nulls = read & (self._videos == NULL)
        self._read = read & ~self._nulls
        self._is_images = column in columns.index.images
        self._frames = np.where(self._read, frames, -1)
        self.is_bad = self._nulls.copy()

    def tasks(
        self, engine: Engine, after: Next, pieces: int = 1, holders: Holders | None = None
    ) -> Iterator[Task]:
        """Yield a task for each video; several where one holds more than 1/`pieces` of the work."""
        groups: defaultdict[tuple[int, Holder | None], defaultdict[int, Slots]]
        groups = defaultdict(lambda: defaultdict(list))
        videos, frames = self._videos[self._read].tolist(), self._frames[self._read].tolist()
        for video, frame, slot in zip(videos, frames, _slots_of(self._read), strict=True):
            holder = holders[slot[0]][self._column, video] if holders else None
            groups[video, holder][frame].append(slot)
        engine.count(frames_delivered=len(frames))

        most = -(-sum(map(len, groups.values())) // pieces)
        read = partial(self._columns.pictures, engine, self._column)
        for (video, holder), slots in groups.items():
            if holder:
                uses = {frame: len(places) for frame, places in slots.items()}
                yield partial(self._scatter, video, slots, partial(holder.pictures, uses))
                continue
            parts = [sorted(slots)]
            opened = engine.videos.if_open(self._sources[video]) if len(slots) > most else None
            if opened and parts[0][0] >= 0 and parts[0][-1] < len(opened.table):
                parts = _join(runs(opened.table, parts[0]), most)
            for part in parts:
                yield partial(self._scatter, video, slots, partial(read, video, part, after))

    def _scatter(
        self,
        video: int,
        slots: Mapping[int, Slots],
        pictures: Callable[[], Iterator[tuple[int, Outcome]]],
    ) -> None:
        frame = min(slots)
        try:
            for frame, picture in pictures():
                if isinstance(picture, DecodeError):
                    where = "" if self._is_images else f"frame {frame} of its video: "
                    self._fail(video, slots[frame], f"{where}{picture}")
                else:
                    self._sink.put(picture, slots[frame])
        except MismatchError as error:
            raise self._mismatch(error, slots[frame][0]) from None
        except StorageError as error:
            raise type(error)(f"Cannot read {self._describe(slots[frame][0])}. {error}") from error

    def _mismatch(self, error: MismatchError, slot: tuple[int, int]) -> DataError:
        return DataError(
            f"Frames that go together differ in resolution or type, {error}, at "
            f"{self._describe(slot)}. Pass decode=Decode(size=(height, width))."
        )

    def _describe(self, slot: tuple[int, int]) -> str:
        return self._columns.index.describe(self._column, int(self._positions[slot]))

    def _fail(self, video: int, slots: Slots, reason: str) -> None:
        problem = f"Cannot decode {self._describe(slots[0])}: {reason}"
        if not self._columns.masking:
            raise DecodeError(f"{problem}. Filter it out, or pass on_error='mask' to get zeros.")
        self._columns.log_once(self._column, video, problem)
        for slot in slots:
            self.is_bad[slot] = True

    def result(self) -> Any:
        """Return the pictures, as `Sink.tensors` does."""
        lists = self._form == "lists"
        if not lists and self._nulls.any():
            self._fail(NULL, _slots_of(self._nulls), "the frame is NULL")
        for slot in _slots_of(self.is_bad & ~self._nulls if lists else self.is_bad):
            self._sink.slot(*slot, self._type_at(slot))[...] = 0
        # In lists, a pad value that is no picture or pixel value stands as it was given.
        as_given: Slots = []
        if self._padding is not None:
            value, slots = self._padding.value, _slots_of(self._padding.where)
            if lists and np.asarray(value).dtype.kind not in "biuf":
                as_given = slots
            else:
                self._pad(slots, value)
        frames = self._sink.tensors()
        for sample, step in _slots_of(self._nulls) if lists else ():
            frames[sample][step] = None
        for sample, step in as_given:
            frames[sample][step] = copy.deepcopy(value)
        return frames

    def _pad(self, slots: Slots, value: Any) -> None:
        options = self._columns.options[self._column]
        for slot in slots:
            picture: Any = np.empty(*self._type_at(slot))
            try:
                picture[...] = value
                if (picture != np.asarray(value)).any():
                    raise ValueError(f"{value!r} would be rounded")
            except (TypeError, ValueError, OverflowError) as error:
                raise ArgumentError(
                    f"pad_values[{self._column!r}] must be a pixel value or a picture that fits "
                    f"{list(picture.shape)} {picture.dtype}: {error}"
                ) from None
            picture = torch.from_numpy(picture) if options.on_gpu else picture
            self._sink.put(picture, [slot])

    def _type_at(self, slot: tuple[int, int]) -> PictureType:
        kind = self._sink.type_at(slot[0])
        if kind is not None:
            return kind
        shape, dtype = self._columns.picture_type(self._column, int(self._videos[slot]))
        # The sample's crop may have been placed already, in another column.
        size = self._augmenter.size_of(slot[0]) if self._augmenter else None
        return (shape[0], *(size or shape[1:])), dtype

    def frame_numbers(self) -> NDArray[np.int64]:
        """Return each frame's number in its video, or an image's order key; -1 for no frame."""
        if self._is_images:
            return np.where(self._read, self._columns.index.sequences.orders(self._positions), -1)
        return self._frames

    def seconds(self) -> NDArray[np.float64]:
        """Return each frame's timestamp in its video; NaN where there is no frame."""
        seconds = np.full(self._read.shape, np.nan)
        for video in () if self._is_images else set(self._videos[self._read].tolist()):
            here = self._read & (self._videos == video) & ~self.is_bad
            if here.any():
                table = self._columns.videos.get().open(self._sources[video]).table
                seconds[here] = table.seconds(self._frames[here])
        return seconds


def _slots_of(mask: NDArray[np.bool_]) -> Slots:
    return [(sample, step) for sample, step in np.argwhere(mask).tolist()]


def _join(parts: list[list[int]], most: int) -> list[list[int]]:
    joined = parts[:1]
    for part in parts[1:]:
        if len(joined[-1]) + len(part) > most:
            joined.append([])
        joined[-1] += part
    return joined


def read_column(
    columns: DecodedColumns, column: str, positions: NDArray[np.int64], after: Next | None = None
) -> FrameRequest:
    """Decode the frames of some rows now, as one window."""
    request = FrameRequest(columns, column, positions[None], "batch")
    for task in request.tasks(columns.engine.get(), after or Next()):
        task()
    return request
