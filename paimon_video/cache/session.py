"""One dataset's use of a FrameCache, in one process."""

import contextlib
import itertools
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

import av
import PIL
import xxhash
from cachetools import LRUCache

from paimon_video.cache import packet_file
from paimon_video.cache.frame_file import FrameFile, record_bytes
from paimon_video.cache.store import FrameCache, Store
from paimon_video.decode.engine import Engine, Next, Outcome
from paimon_video.decode.planes import Planes
from paimon_video.errors import DecodeError
from paimon_video.media.packets import PacketTable
from paimon_video.options import Decode
from paimon_video.table.cells import Encoded
from paimon_video.table.frames import FrameIndex

_MAPPED_FILES = 4096
_SHARE_FOR_FRAMES = 0.99  # The rest is for packet tables, which save far more time a byte.
_SHARE_FREED_AT_ONCE = 0.05
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 120.0

logger = logging.getLogger("paimon_video")


def _digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def _frames_name(where: Encoded, options: Decode) -> str:
    backend = "torchcodec" if options.backend == "torchcodec" else "pyav"
    return _digest(*where.key, backend, options.size, options.mode) + ".frames"


def _packets_name(where: Encoded) -> str:
    return _digest(*where.key) + ".packets"


class CacheSession:
    """A full cache takes no more of this dataset's frames, and drops none of them.

    Under a shuffle every frame is as likely as any other, so replacing one gains nothing. Files of
    other datasets make room, unless they have been used since this one last looked for room.
    """

    def __init__(
        self, cache: FrameCache, index: FrameIndex, options: Mapping[str, Decode], built_ns: int
    ) -> None:
        self._store = Store(cache)
        self._cells, self._options = index.cells, options
        self._idle_since_ns = built_ns
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._files = index.files.get()
        self._open: LRUCache[tuple[str, int], FrameFile] = LRUCache(_MAPPED_FILES)
        self._lock = threading.Lock()
        self._own_names: set[str] = set()
        self._full_until = 0.0
        self._has_warned = self._has_dropped = False

    def _identity(self, name: str, where: Encoded) -> int:
        """Changes when the file is rewritten, or when another FFmpeg may give other pixels."""
        version = self._files.version(where.uri) if where.uri else None
        parts = name, version, av.__version__, av.library_versions, PIL.__version__
        return int(_digest(*parts)[:16], 16)

    def table(self, where: Encoded, build: Callable[[], PacketTable]) -> PacketTable:
        """Return the remembered packet table, or `build` and remember it."""
        name = _packets_name(where)
        identity, path = self._identity(name, where), self._store.root / name
        with contextlib.suppress(OSError):
            if (table := packet_file.from_bytes(path.read_bytes(), identity)) is not None:
                os.utime(path)
                return table
        table = build()
        data, limit = packet_file.to_bytes(table, identity), self._store.max_bytes
        self._write(lambda: self._store.create(name, data, limit), len(data), limit)
        return table

    def pictures(
        self, engine: Engine, column: str, video: int, frames: Sequence[int], after: Next
    ) -> Iterator[tuple[int, Outcome]]:
        where, options = self._cells[column].videos[video], self._options[column]
        file, hits = self._file(column, video), set()
        for frame, picture in file.get(frames):
            hits.add(frame)
            yield frame, picture
        missing = [frame for frame in frames if frame not in hits]
        engine.count(cache_hits=len(hits), cache_misses=len(missing))
        table = None
        if missing and time.monotonic() >= self._full_until:
            with contextlib.suppress(DecodeError):
                table = engine.videos.open(where).table
        if table is None:
            yield from engine.pictures(where, missing, options, after) if missing else ()
            return
        for gop, wanted in itertools.groupby(missing, table.gop_of):
            with self._store.turn(f"{file.name} {gop.start}"):
                found = self._fill(engine, column, video, list(wanted), gop, len(table))
            yield from found.items()

    def _fill(
        self, engine: Engine, column: str, video: int, wanted: list[int], gop: range, count: int
    ) -> dict[int, Outcome]:
        """Cache all of a GOP that the dataset uses, so that no later miss decodes it again."""
        file, cells = self._file(column, video), self._cells[column]
        # Whoever held the turn before may have just written these.
        found: dict[int, Outcome] = dict(file.get(wanted))
        needed = set(wanted) - found.keys()
        if not needed:
            return found
        others = cells.frames_within(video, gop)
        frames = sorted(needed.union(set(others) - file.listed(gop)))
        options, after = self._options[column], Next(follows=False)
        for frame, picture in engine.pictures(cells.videos[video], frames, options, after):
            if frame in needed:
                found[frame] = picture
            if not isinstance(picture, DecodeError) and time.monotonic() >= self._full_until:
                self._put(file, frame, picture, count)
        return found

    def _put(self, file: FrameFile, frame: int, picture: Planes, count: int) -> None:
        limit = int(self._store.max_bytes * _SHARE_FOR_FRAMES)
        size = record_bytes(picture) + 8 * (count + 2)
        if not self._write(lambda: file.put(frame, picture, count, limit), size, limit):
            with self._lock:
                if (now := time.monotonic()) >= self._full_until:
                    self._full_until, self._idle_since_ns = (
                        now + self._retry_seconds,
                        time.time_ns(),
                    )
                    self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    def _write(self, attempt: Callable[[], bool], size: int, limit: int) -> bool:
        try:
            if attempt():
                return True
            goal = limit - max(size, int(limit * _SHARE_FREED_AT_ONCE))
            if self._store.evict(goal, self._names(), self._idle_since_ns) > goal:
                self._drop_files_of_other_frames()
            return attempt()
        except FileNotFoundError:  # Evicted or deleted meanwhile; the next frame makes it anew.
            return True
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Cannot write to the frame cache, so decoding goes on: %s", error)
            return False

    def _drop_files_of_other_frames(self) -> None:
        """Once, remove files of our videos that mostly hold frames for another filter."""
        if self._has_dropped:
            return
        self._has_dropped, everything = True, range(sys.maxsize)
        for column, cells in self._cells.items():
            for video, where in enumerate(cells.videos):
                name = _frames_name(where, self._options[column])
                if (self._store.root / name).exists():
                    listed = self._file(column, video).listed(everything)
                    used = listed.intersection(cells.frames_within(video, everything))
                    if 2 * len(used) < len(listed):
                        self._store.remove(name)

    def _file(self, column: str, video: int) -> FrameFile:
        with self._lock:
            file = self._open.get((column, video))
        if file is None:
            where = self._cells[column].videos[video]
            name = _frames_name(where, self._options[column])
            file = FrameFile(self._store, name, self._identity(name, where))
            with self._lock:
                self._open[column, video] = file
        return file

    def _names(self) -> set[str]:
        self._own_names = self._own_names or {
            name
            for column, options in self._options.items()
            for where in self._cells[column].videos
            for name in (_frames_name(where, options), _packets_name(where))
        }
        return self._own_names
