"""What makes the local shuffle fast: each decoded frame is held until its last use."""

import contextlib
import threading
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from paimon_video.batch import Recipe
from paimon_video.decode.engine import Engine, Next, Outcome
from paimon_video.decode.planes import Planes
from paimon_video.decode.pool import decoder_bytes, picture_bytes
from paimon_video.decode.videos import Video
from paimon_video.errors import DecodeError
from paimon_video.media.source import ByteSource
from paimon_video.plan.lanes import Int64s
from paimon_video.process import waiting
from paimon_video.table.cells import NULL

_PACKETS_AHEAD = 16


class Hold:
    """One budget for held frames and idle decoders. Frames come first."""

    def __init__(self, engine: Engine, max_bytes: int) -> None:
        self.bytes = 0
        self._engine, self._max_bytes = engine, max_bytes
        self._lock = threading.Lock()
        self.change(0)

    def change(self, size: int) -> bool:
        with self._lock:
            if self.bytes + size > self._max_bytes:
                return False
            self.bytes += size
            self._engine.pool.resize(self._max_bytes - self.bytes)
            return True


class Track:
    """The frames of one video that one lane will want, with how often it will want each."""

    def __init__(self, tracks: "Tracks", column: str, video: int, uses: Counter[int]) -> None:
        self._decoded, self._engine, self._hold = tracks.recipe.decoded, tracks.engine, tracks.hold
        self._column, self._video, self._uses = column, video, uses
        self._frames = sorted(uses)
        self._done = 0  # How many of `_frames` have been decoded.
        self._held: dict[int, Planes] = {}
        self._ahead: ByteSource | None = None
        self._lock = threading.Lock()

    def pictures(self, wanted: Mapping[int, int]) -> Iterator[tuple[int, Outcome]]:
        """Yield the `wanted` frames, counting that many uses of each."""
        with contextlib.ExitStack() as stack:
            if self._lock.acquire(blocking=False):
                stack.callback(self._lock.release)
            else:
                with waiting():
                    stack.enter_context(self._lock)
            self._uses.subtract(wanted)
            missing = [frame for frame in wanted if frame not in self._held]
            for frame in wanted.keys() - missing:
                yield frame, self._held[frame]
                if self._uses[frame] <= 0:
                    self._hold.change(-_size(self._held.pop(frame)))
            if not missing:
                return
            stop, goes_on = self._how_far(max(missing))
            frames = sorted({*missing, *self._frames[self._done : stop]})
            self._done = max(self._done, stop)
            for frame, picture in self._decoded.pictures(
                self._engine, self._column, self._video, frames, Next(goes_on, source=self._ahead)
            ):
                if frame in wanted:
                    yield frame, picture
                # What does not fit, or has failed, is decoded again when it is wanted.
                if self._uses[frame] <= 0 or isinstance(picture, DecodeError):
                    continue
                if self._hold.change(_size(picture)):
                    self._held[frame] = _compact(picture)

    def _how_far(self, last: int) -> tuple[int, bool]:
        """Decode to the end of the GOP if its pictures take less memory than its decoder."""
        stop = bisect_right(self._frames, last)
        where = self._decoded.index.cells[self._column].videos[self._video]
        try:
            video = self._engine.videos.open(where)
        except DecodeError:
            return stop, False
        table, setup = video.table, video.table.packets.setup
        if self._ahead is None and self._decoded.index.is_remote:
            self._ahead = _reading_ahead(video, self._frames[-1])
        size = picture_bytes(setup, self._decoded.options[self._column])
        gop_end = max(stop, bisect_right(self._frames, table.gop_of(last).stop - 1))
        if (gop_end - stop) * size <= decoder_bytes(setup):
            return gop_end, False
        return stop, True


def _reading_ahead(video: Video, last_frame: int) -> ByteSource:
    """A lane goes on through its video, so one request can serve several batches."""
    table, packets = video.table, video.table.packets
    last = table.stop_of(min(max(last_frame, 0), len(table) - 1)) - 1
    end = packets.positions.item(last) + packets.sizes.item(last)
    return video.source.buffered(int(_PACKETS_AHEAD * packets.sizes.mean()), forward_to=end)


def _size(picture: Planes) -> int:
    return sum(plane.nbytes for plane in picture)


def _compact(picture: Planes) -> Planes:
    """Copy a small picture out of FFmpeg's buffer, whose padding would dwarf it."""
    return (
        np.array(picture) if isinstance(picture, tuple) and picture[0].size < 256 * 256 else picture
    )


class Tracks:
    """The tracks of the lanes that a pass is in. Only the thread that plans batches calls it."""

    def __init__(
        self, recipe: Recipe, samples: Int64s, pieces: Int64s, engine: Engine, max_bytes: int
    ) -> None:
        self.recipe, self.engine, self.hold = recipe, engine, Hold(engine, max_bytes)
        self._bounds = np.r_[pieces, len(recipe.windows)]
        self._reads = np.bincount(samples, minlength=len(recipe.windows)).astype(np.uint8)
        self._open: dict[int, dict[tuple[str, int], Track]] = {}
        self._left: Counter[int] = Counter()

    def of(self, indices: Int64s) -> list[Mapping[tuple[str, int], Track]]:
        """Return, for each sample of the next batch, its tracks by column and video."""
        result: list[Mapping[tuple[str, int], Track]] = []
        for piece in (np.searchsorted(self._bounds, indices, side="right") - 1).tolist():
            if piece not in self._open:
                self._begin(piece)
            result.append(self._open[piece])
            self._left[piece] -= 1
            if not self._left[piece]:
                del self._open[piece], self._left[piece]
        return result

    def _begin(self, piece: int) -> None:
        first, stop = self._bounds[piece : piece + 2]
        members = np.flatnonzero(self._reads[first:stop]) + first
        samples = np.repeat(members, self._reads[members])
        recipe, anchors = self.recipe, self.recipe.windows.anchors(samples)
        self._left[piece], self._open[piece] = len(samples), {}
        for column in recipe.decoded.options:
            positions, is_pad = recipe.windows.positions(anchors, column)
            read = positions[~is_pad] if column in recipe.pad_values else positions.ravel()
            videos, frames = recipe.decoded.index.locate(column, read)
            for video in set(videos.tolist()) - {NULL}:
                uses = Counter(frames[videos == video].tolist())
                self._open[piece][column, video] = Track(self, column, video, uses)
