"""Where the times of a table's frames come from: its timestamp column, or else its videos."""

import contextlib
import functools
import logging
from collections.abc import Callable

import numpy as np

from paimon_video.arrays import Int64s, Seconds, evenly
from paimon_video.errors import DataError, DecodeError, PaimonVideoError, StorageError
from paimon_video.loading.reader import RowReader
from paimon_video.rates import USUAL_FPS
from paimon_video.runtime.local import ProcessLocal
from paimon_video.runtime.parallel import in_threads
from paimon_video.sampling.clock import SLACK, Clock
from paimon_video.storage.encoded import NULL
from paimon_video.table.index import FrameIndex
from paimon_video.table.times import TIME_COLUMN, Times, clock_of

_MOST_COMPARED = 4  # Videos.
_AGREEMENT = 1e-4  # Seconds.
_REMEMBERED, _OPENED_AT_ONCE = 256, 32
_ROWS_AT_ONCE = 1 << 20
UNKNOWN_SECONDS = 1e6  # The length of a video that does not open: no span is short or outside it.

logger = logging.getLogger("paimon_video")


def clock_for(reader: RowReader, column: str, needs_times: bool = True) -> Clock:
    """Return the clock of a decoded column. The reader has loaded the timestamps, if any.

    The timestamp column saves opening videos, and is used if a few of them agree with it.
    """
    index = reader.index
    times = clock_of(index)
    by_rows = ColumnClock(index, times) if times and _never_falls(index, times) else None
    if column in index.images:
        if by_rows is None and needs_times:
            raise DataError(
                f"{column!r} of {index.name} holds images, and no rising {TIME_COLUMN!r} column "
                "says when they were taken. Count rows with ContiguousWindowDataset instead."
            )
        return by_rows or ColumnClock(index, None)
    by_videos = VideoClock(reader, column)
    return by_rows if by_rows and _agree(index, by_rows, by_videos) else by_videos


def _never_falls(index: FrameIndex, times: Times) -> bool:
    def check() -> None:
        starts, count = index.sequences.starts, index.sequences.row_count
        for first in range(0, count, _ROWS_AT_ONCE):
            positions = np.arange(max(first - 1, 0), min(first + _ROWS_AT_ONCE, count))
            seconds = times.at(positions)
            falls = positions[1:][np.diff(seconds) < 0]
            if not np.isfinite(seconds).all() or not np.isin(falls, starts).all():
                raise DataError("The timestamps fall.")

    with contextlib.suppress(DataError):
        index.passes_once("rising times", check)
        return True
    return False


def _agree(index: FrameIndex, by_rows: "ColumnClock", by_videos: "VideoClock") -> bool:
    count = len(index.sequences.starts)
    for sequence in evenly(range(count), min(max(count // 4, 1), _MOST_COMPARED))[:, None]:
        frames = np.arange(index.sequences.lengths[sequence].item())[None]
        with contextlib.suppress(PaimonVideoError):  # It is reported when it is read.
            theirs, ours = by_videos.times_of(sequence.item()), by_rows.at(sequence, frames)[0]
            if (np.abs(ours - theirs) > _AGREEMENT + by_rows.slack(ours)).any():
                logger.warning(
                    "The column %r of %s is not the videos' own time, which is what counts here.",
                    *(TIME_COLUMN, index.name),
                )
                return False
    return True


def _episode_starts(index: FrameIndex, sequences: Int64s) -> Int64s:
    """Return the position of the first row of each sequence's episode."""
    starts: Int64s = index.sequences.starts[index.first_sequences[sequences]]
    return starts


class ColumnClock(Clock):
    """Without `times`, rows are taken to come at the usual rate."""

    def __init__(self, index: FrameIndex, times: Times | None) -> None:
        self._index, self._times = index, times

    def counts(self, sequences: Int64s) -> Int64s:
        return self._index.sequences.lengths[sequences]

    def at(self, sequences: Int64s, frames: Int64s) -> Seconds:
        positions = self._index.sequences.starts[sequences, None] + frames
        origins = _episode_starts(self._index, sequences)
        if self._times is None:
            return (positions - origins[:, None]) / USUAL_FPS
        seconds = self._times.at(positions.ravel()).reshape(positions.shape)
        return seconds - self._times.at(origins)[:, None]

    def slack(self, seconds: Seconds) -> Seconds:
        """Return how much later than a video's time float32 may have put it."""
        is_single = self._times and self._times.is_single
        return SLACK + np.abs(seconds) * (float(np.finfo(np.float32).eps) if is_single else 0)

    def on_screen(self, sequences: Int64s, seconds: Seconds) -> Int64s:
        seconds, low = seconds + self.slack(seconds), np.zeros(seconds.shape, np.int64)
        high = low + self.counts(sequences)[:, None]
        while (high - low > 1).any():
            middle = (low + high) // 2
            has_come = self.at(sequences, middle) <= seconds
            low, high = np.where(has_come, middle, low), np.where(has_come, high, middle)
        return low


class VideoClock(Clock):
    """Opens the videos of the sequences that it is asked about, and no others."""

    def __init__(self, reader: RowReader, column: str) -> None:
        self._reader, self._index, self._column = reader, reader.index, column
        self._remembered = ProcessLocal(functools.partial(_remembering, reader, column))

    def times_of(self, sequence: int) -> Seconds:
        return self._remembered.get()(sequence)

    def _each(self, sequences: Int64s) -> list[Seconds]:
        distinct = list(dict.fromkeys(sequences.tolist()))
        if self._index.is_remote and len(distinct) > 1:
            found = in_threads(self._or_stand_in, distinct, _OPENED_AT_ONCE)
        else:
            found = list(map(self._or_stand_in, distinct))
        by_sequence = dict(zip(distinct, found, strict=True))
        return [by_sequence[sequence] for sequence in sequences.tolist()]

    def _or_stand_in(self, sequence: int) -> Seconds:
        """Decoding names the row of a bad video, and masks it if it is to."""
        try:
            return self.times_of(sequence)
        except DecodeError:
            return np.array([0, UNKNOWN_SECONDS / 2])
        except StorageError as error:
            where = self._index.describe(self._column, self._index.sequences.starts.item(sequence))
            raise type(error)(f"Cannot read {where}. {error}") from error

    def counts(self, sequences: Int64s) -> Int64s:
        if self._column in self._index.whole_videos:
            return np.array([len(times) for times in self._each(sequences)])
        return self._index.sequences.lengths[sequences]

    def at(self, sequences: Int64s, frames: Int64s) -> Seconds:
        pairs = zip(self._each(sequences), frames, strict=True)
        return np.stack([times.take(own, mode="clip") for times, own in pairs])

    def on_screen(self, sequences: Int64s, seconds: Seconds) -> Int64s:
        pairs = zip(self._each(sequences), seconds + SLACK, strict=True)
        frames = np.stack([times.searchsorted(own, "right") for times, own in pairs]) - 1
        return np.asarray(frames.clip(0, self.counts(sequences)[:, None] - 1))


def _remembering(reader: RowReader, column: str) -> Callable[[int], Seconds]:
    return functools.lru_cache(_REMEMBERED)(functools.partial(_video_times, reader, column))


def _video_times(reader: RowReader, column: str, sequence: int) -> Seconds:
    index = reader.index
    first, count = index.sequences.starts.item(sequence), index.sequences.lengths.item(sequence)
    positions = np.r_[_episode_starts(index, np.array([sequence])), first : first + count]
    videos, frames = index.locate(column, positions)
    is_shown = videos != NULL
    if not is_shown.any():
        raise DecodeError("it has no video")
    table = reader.open_video(column, videos[is_shown].item(0)).table
    if column in index.whole_videos:
        # Where parts were joined the time may step back. Such a frame is never on screen alone.
        times: Seconds = np.maximum.accumulate(table.seconds(np.arange(len(table))))
        return times - times.item(0)
    if np.ptp(videos[is_shown]) or (np.diff(frames[is_shown]) < 0).any():
        raise DataError(
            f"The rows from {index.describe(column, first)} on do not run forward through one "
            f"video, so its timestamps do not tell their times. Give the table a {TIME_COLUMN!r}."
        )
    shown = np.maximum.accumulate(table.seconds(frames[is_shown].clip(0, len(table) - 1)))
    # A NULL frame lies between its neighbours.
    times = np.asarray(np.interp(positions, positions[is_shown], shown))
    return times[1:] - times.item(0)
