"""Check a video file and describe it for the writer."""

import contextlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypaimon.table.row.blob import VideoFrameDescriptor
from pypaimon.table.row.video_keyframe_index import VideoKeyframeIndex

from paimon_video.errors import DecodeError, NotFoundError, StorageError
from paimon_video.media import boxes
from paimon_video.media.index import build_table
from paimon_video.media.length import declared_size
from paimon_video.media.packets import PacketTable
from paimon_video.media.source import ByteSource


@dataclass(frozen=True)
class VideoFile:
    """A file that has been found to be a whole video."""

    path: str
    size: int
    modified_ns: int
    seconds: NDArray[np.float64]  # The timestamp of each frame.
    keyframe_index: bytes

    def __len__(self) -> int:
        return len(self.seconds)

    def cells(self, frames: range) -> list[bytes]:
        """Return descriptors that point into what `open` gives."""
        index = (self.size, len(self.keyframe_index)) if self.keyframe_index else (-1, 0)
        return [
            VideoFrameDescriptor(self.path, 0, self.size, n, *index).serialize() for n in frames
        ]

    def open(self) -> io.RawIOBase:
        """Return the video followed by its index: pypaimon wants both from one file."""
        status = os.stat(self.path)
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise StorageError(f"{self.path} changed during the import. Import it again.")
        return _WithTail(self.path, self.size, self.keyframe_index)


class _WithTail(io.FileIO):
    def __init__(self, path: str, size: int, tail: bytes) -> None:
        super().__init__(path)
        self._size, self._tail = size, tail

    def read(self, count: Any = -1) -> bytes:
        at = self.tell()
        if at < self._size:
            if data := super().read(count):
                return data
            raise StorageError(f"{self.name} was cut short during the import. Import it again.")
        data = self._tail[at - self._size :][: None if count is None or count < 0 else count]
        self.seek(at + len(data))
        return data


def check_video(path: str) -> VideoFile:
    with opened_video(path) as (file, _, _):
        return file


@contextlib.contextmanager
def opened_video(path: str) -> Iterator[tuple[VideoFile, ByteSource, PacketTable]]:
    try:
        os.path.abspath(path).encode()  # The table stores it as text.
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())

            def read_at(offset: int, length: int) -> bytes:
                file.seek(offset)
                return file.read(length)

            source = ByteSource(status.st_size, read_at)
            table = whole_table(source)
            index, seconds = _keyframe_index(source, table), table.seconds(np.arange(len(table)))
            found = VideoFile(
                os.path.abspath(path), source.size, status.st_mtime_ns, seconds, index
            )
            yield found, source, table
    except DecodeError as error:
        raise DecodeError(f"Cannot import {path}: {error}.") from error
    except UnicodeError:
        raise StorageError(
            f"Cannot import {path!a}: its name is not UTF-8 here. Rename it, or use a UTF-8 locale."
        ) from None
    except FileNotFoundError:
        raise NotFoundError(f"Cannot import {path}: there is no such file.") from None
    except OSError as error:
        raise StorageError(f"Cannot import {path}: {error.strerror or error}.") from error


def whole_table(source: ByteSource) -> PacketTable:
    """Return the packet table of a video that is neither cut short nor known to be damaged."""
    if not source.size:
        raise DecodeError("it is empty, so it is not a video")
    needed = declared_size(source)
    if needed <= source.size:
        table = build_table(source)
        packets = table.packets
        if packets.scattered is None:
            needed = int((packets.positions.astype(np.int64) + packets.sizes).max())
    if needed > source.size:
        raise DecodeError(f"it is cut short, with {source.size} of at least {needed} bytes")
    if table.unreadable:
        raise DecodeError(f"it is damaged or cut short from frame {min(table.unreadable)} on")
    return table


def _keyframe_index(source: ByteSource, table: PacketTable) -> bytes:
    """Return pypaimon's seek index, which it would otherwise decode the whole video to build."""
    top = list(boxes.top_level(source))
    if not top or top[-1].end != source.size:
        return b""
    skipped = (b"mdat", b"free", b"skip")
    ranges = [(b.start, (b.body if b.kind in skipped else b.end) - b.start) for b in top]
    keyframes = [
        (frame, table.frame_pts.item(frame), table.packets.positions.item(packet))
        for packet in table.starts[0].tolist()
        if (frame := table.packet_frames.item(packet)) >= 0
    ]
    step = len(keyframes) // VideoKeyframeIndex.MAX_KEYFRAME_COUNT + 1
    try:
        return bytes(VideoKeyframeIndex(ranges, keyframes[::step]).serialize())
    except ValueError:  # The format cannot describe this video: its frame 0 is no keyframe, say.
        return b""
