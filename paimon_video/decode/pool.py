"""The decoders of one worker, bounded in bytes."""

import threading
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any

from paimon_video.decode.backend import Backend, Decoder
from paimon_video.decode.cursor import Cursor
from paimon_video.decode.footprint import USUAL_BUFFERS, decoder_bytes, usual_decoder_bytes
from paimon_video.decode.videos import Video
from paimon_video.media.codec import CodecSetup

# A keyframe resets these completely. Others remember parameter sets through a reset, which
# could spoil an earlier part of the video, and a new decoder costs them little.
_REUSABLE = {"av1", "vp8", "vp9"}

# Decoders that stand closer together than this save each other next to nothing.
_FRAMES_PER_GUESS = 48
_MOST_GUESSES = 256
_MOST_GUESSES_ON_GPU = 8  # Their memory is the model's, and outside torch's allocator.


class DecoderPool:
    """Lends each decoder to one thread at a time, and drops the least recently used.

    Decoders at work and reserved bytes come first. Idle decoders get what is left of `max_bytes`.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.idle_bytes = 0
        self._reserved = 0
        self._released: deque[int] = deque()  # Yet to be taken off `_reserved`.
        self._alive: weakref.WeakSet[Decoder] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._lent: dict[Cursor, int] = {}
        self._idle: OrderedDict[Cursor | Decoder, tuple[list[Any], Hashable, int]] = OrderedDict()
        self._shelves: defaultdict[Hashable, list[Any]] = defaultdict(list)
        self._guesses: dict[Cursor, None] = {}  # Parked with no request in sight, oldest first.

    @property
    def decoders_open(self) -> int:
        return len(self._alive)

    def lend(self, video: Video, backend: Backend, frames: Sequence[int]) -> Cursor:
        """Return the cursor that is closest to `frames`, or a new one at their start.

        Give it back through `park`, `recycle` or `discard`.
        """
        setup, decoder = video.table.packets.setup, None
        with self._lock:
            if near := self._shelves.get((video, backend)):
                start = video.table.start_of(frames[0])[0]
                able = [c for c in near if c.origin <= start <= c.next_packet and c.reaches(frames)]
                if able:
                    cursor: Cursor = max(able, key=lambda cursor: cursor.next_packet)
                    self._count_lent(cursor, self._remove(cursor))
                    return cursor
            if spares := self._shelves.get((setup, backend)):
                decoder = spares[-1]
                size = self._remove(decoder)
        if decoder is None:
            decoder = backend.decoder(setup, backend.device)
            size = usual_decoder_bytes(setup, backend.on_gpu)
            self._alive.add(decoder)
        cursor = Cursor(video, decoder, frames[0], by_frame=backend.on_gpu)
        with self._lock:
            self._count_lent(cursor, size)
        return cursor

    def park(self, cursor: Cursor, backend: Backend, is_guess: bool) -> None:
        """Keep a cursor where it stands. `is_guess` says that no request is known to want it."""
        table, key = cursor.video.table, (cursor.video, backend)
        size = _bytes_of(cursor.decoder, table.packets.setup, len(cursor.kept))
        most = _MOST_GUESSES
        if backend.on_gpu:
            size, most = usual_decoder_bytes(table.packets.setup, True), _MOST_GUESSES_ON_GPU
        with self._lock:
            if is_guess:
                own = [other for other in self._shelves.get(key, ()) if other in self._guesses]
                if len(own) > len(table) // _FRAMES_PER_GUESS:
                    self._remove(own[0])
                elif len(self._guesses) >= most:
                    self._remove(next(iter(self._guesses)))
                self._guesses[cursor] = None
            self._reserved -= self._lent.pop(cursor)
            self._shelve(cursor, key, size)

    def recycle(self, cursor: Cursor, backend: Backend) -> None:
        """Keep only the decoder, for any video that is encoded in the same way."""
        packets = cursor.video.table.packets
        # On a GPU, torchcodec keeps spare decoders of its own.
        if packets.setup.codec not in _REUSABLE or packets.side_data or backend.on_gpu:
            self.discard(cursor)
            return
        cursor.decoder.reset()
        size = _bytes_of(cursor.decoder, packets.setup, 0)
        with self._lock:
            self._reserved -= self._lent.pop(cursor)
            self._shelve(cursor.decoder, (packets.setup, backend), size)

    def discard(self, cursor: Cursor) -> None:
        with self._lock:
            self._reserved -= self._lent.pop(cursor)

    def reserve(self, size: int) -> bool:
        """Set `size` bytes aside for something else, if they fit."""
        with self._lock:
            self._count_released()
            if self._reserved + size > self.max_bytes:
                return False
            self._reserved += size
            self._shrink()
            return True

    def release(self, size: int) -> None:
        """It takes no lock: the garbage collector may call it in a thread that holds it."""
        self._released.append(size)

    def resize(self, max_bytes: int) -> None:
        with self._lock:
            self.max_bytes = max_bytes
            self._shrink()

    def _count_lent(self, cursor: Cursor, size: int) -> None:
        self._lent[cursor] = size
        self._reserved += size
        self._shrink()

    def _shelve(self, item: Cursor | Decoder, key: Hashable, size: int) -> None:
        shelf = self._shelves[key]
        shelf.append(item)
        self._idle[item] = shelf, key, size
        self.idle_bytes += size
        self._shrink()

    def _count_released(self) -> None:
        while self._released:
            self._reserved -= self._released.popleft()

    def _shrink(self) -> None:
        self._count_released()
        while self._idle and self.idle_bytes + self._reserved > self.max_bytes:
            self._remove(next(iter(self._idle)))

    def _remove(self, item: Any) -> int:
        shelf, key, size = self._idle.pop(item)
        self.idle_bytes -= size
        self._guesses.pop(item, None)
        shelf.remove(item)
        if not shelf:
            del self._shelves[key]
        return size


def _bytes_of(decoder: Decoder, setup: CodecSetup, kept: int) -> int:
    buffers = decoder.picture_buffers()
    return decoder_bytes(setup, USUAL_BUFFERS + kept if buffers is None else buffers)
