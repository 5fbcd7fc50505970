"""The cached frames of one video under one set of options: one append-only file.

    header   identity, frame count
    index    for each frame, the offset of its record, or 0
    records  checksum, channels, height, width, bytes a sample, then the samples

A record is used only if its checksum, which is seeded with the video's identity and the frame's
number, matches. So no state of the file can give a wrong pixel.
"""

import os
import struct
import time
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import xxhash

from paimon_video.cache.store import Store, write_all
from paimon_video.decode.planes import Planes

_HEADER = struct.Struct("<QQ")
_ENTRY = struct.Struct("<Q")
_SHAPE = struct.Struct("<IIII")
_PREFIX = _ENTRY.size + _SHAPE.size
_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.float32}
_TOUCH_SECONDS = 0.5


def record_bytes(picture: Planes) -> int:
    return -(-(_PREFIX + sum(plane.nbytes for plane in picture)) // 8) * 8


class FrameFile:
    def __init__(self, store: Store, name: str, identity: int) -> None:
        self._store, self.name, self._identity = store, name, identity
        self._path = str(store.root / name)
        self._mapped: tuple[tuple[int, int], memoryview] = (0, 0), memoryview(b"")

    def _view(self) -> tuple[memoryview, int]:
        """Return the file as it is now and its frame count, which is 0 if it is of no use."""
        try:
            # Asked each time: touching a page beyond the end of a cut file would end the process.
            status = os.stat(self._path)
            version, view = self._mapped
            if not view or time.time() - status.st_mtime > _TOUCH_SECONDS:
                os.utime(self._path)  # Marks it as in use, for eviction.
            if version != (status.st_ino, status.st_size):
                with pa.memory_map(self._path) as file:  # Unlike mmap's, holds no descriptor.
                    view = memoryview(file.read_buffer()).cast("B")
                self._mapped = (status.st_ino, len(view)), view
            identity, count = _HEADER.unpack_from(view)
            if identity == self._identity and _HEADER.size + count * _ENTRY.size <= len(view):
                return view, count
        except (OSError, struct.error, TypeError):
            pass
        self._mapped = (0, 0), memoryview(b"")
        return self._mapped[1], 0

    def listed(self, frames: range) -> set[int]:
        """Return those of `frames` that have a record, without checking it."""
        view, count = self._view()
        return {frame for frame in frames[:count] if _offset(view, count, frame)}

    def get(self, frames: Iterable[int]) -> Iterator[tuple[int, Planes]]:
        """Yield those of `frames` whose records are whole."""
        view, count = self._view()
        for frame in frames:
            offset = _offset(view, count, frame)
            if offset and (picture := self._record(view, offset, frame)) is not None:
                yield frame, picture

    def _record(self, view: memoryview, offset: int, frame: int) -> Planes | None:
        (checksum,) = _ENTRY.unpack_from(view, offset)
        channels, height, width, itemsize = _SHAPE.unpack_from(view, offset + _ENTRY.size)
        end = offset + _PREFIX + channels * height * width * itemsize
        if end > len(view) or self._checksum(view[offset + _ENTRY.size : end], frame) != checksum:
            return None
        samples = np.frombuffer(view[offset + _PREFIX : end], _DTYPES[itemsize])
        return samples.reshape(channels, height, width)

    def _checksum(self, data: memoryview, frame: int) -> int:
        return xxhash.xxh3_64_intdigest(data, seed=(self._identity + frame) % 2**64)

    def put(self, frame: int, picture: Planes, frame_count: int, limit: int) -> bool:
        """Add a frame. Return False if the cache would pass `limit` bytes."""
        if self._view()[1] != frame_count and not self._create(frame_count, limit):
            return False
        record = np.zeros(record_bytes(picture), np.uint8)
        shape, itemsize = (len(picture), *picture[0].shape), picture[0].itemsize
        end = _PREFIX + len(picture) * picture[0].nbytes
        np.stack(tuple(picture), out=record[_PREFIX:end].view(_DTYPES[itemsize]).reshape(shape))
        _SHAPE.pack_into(record.data, _ENTRY.size, *shape, itemsize)
        _ENTRY.pack_into(record.data, 0, self._checksum(record.data[_ENTRY.size : end], frame))
        if (place := self._store.append(self.name, len(record), limit=limit)) is None:
            return False
        handle, offset = place
        try:
            write_all(handle, record.data, offset)
            write_all(handle, _ENTRY.pack(offset), _HEADER.size + frame * _ENTRY.size)
        finally:
            os.close(handle)
        return True

    def _create(self, frame_count: int, limit: int) -> bool:
        head = _HEADER.pack(self._identity, frame_count) + bytes(frame_count * _ENTRY.size)
        return self._store.create(
            self.name, head, limit, unless=lambda: self._view()[1] == frame_count
        )


def _offset(view: memoryview, count: int, frame: int) -> int:
    if not 0 <= frame < count:
        return 0
    offset: int = _ENTRY.unpack_from(view, _HEADER.size + frame * _ENTRY.size)[0]
    return offset if offset + _PREFIX <= len(view) else 0
