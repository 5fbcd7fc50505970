"""The idle decoders of one process, bounded in bytes."""

import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Sequence

from paimon_video.decode.backend import Backend, Decoder
from paimon_video.decode.cursor import Cursor
from paimon_video.decode.videos import Video
from paimon_video.media.codec import CodecSetup
from paimon_video.options import Decode

# A keyframe resets these completely. Others remember parameter sets through a reset, which
# could spoil an earlier part of the video, and a new decoder costs them little.
_REUSABLE = {"av1", "vp8", "vp9"}

_CONTEXT_BYTES = 512 << 10
_PICTURES_IN_A_DECODER = 8


def decoder_bytes(setup: CodecSetup, kept: int = 0) -> int:
    """Estimate the memory of a decoder that also holds `kept` finished frames."""
    picture = (setup.width + 64) * (setup.height + 32) * 3 // 2
    return _CONTEXT_BYTES + (_PICTURES_IN_A_DECODER + kept) * picture


def picture_bytes(setup: CodecSetup, options: Decode) -> int:
    """Estimate the memory of one converted picture."""
    height, width = options.output_size(max(setup.height, 1), max(setup.width, 1))
    return height * width * (1 if options.mode == "gray" else 3)


class DecoderPool:
    """Lends each decoder to one thread at a time, and drops the least recently used."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.bytes = 0
        self.alive: weakref.WeakSet[Decoder] = weakref.WeakSet()  # Idle or lent.
        self._lock = threading.Lock()
        self._idle: OrderedDict[Cursor | Decoder, tuple[Hashable, int]] = OrderedDict()
        self._cursors: defaultdict[Hashable, list[Cursor]] = defaultdict(list)
        self._spares: defaultdict[Hashable, list[Decoder]] = defaultdict(list)

    def lend(self, video: Video, backend: Backend, frames: Sequence[int]) -> Cursor:
        """Return the cursor that is closest to `frames`, or a new one at their start."""
        setup, start = video.table.packets.setup, video.table.start_of(frames[0])[0]
        with self._lock:
            near = self._cursors.get((video, backend), ())
            able = [c for c in near if c.origin <= start <= c.next_packet and c.reaches(frames)]
            if able:
                cursor = max(able, key=lambda cursor: cursor.next_packet)
                self._remove(cursor)
                return cursor
            spare = self._spares.get((setup, backend), [None])[-1]
            if spare is not None:
                self._remove(spare)
        decoder = spare or backend.decoder(setup, backend.device)
        self.alive.add(decoder)
        return Cursor(video, decoder, frames[0])

    def park(self, cursor: Cursor, backend: Backend) -> None:
        """Keep a cursor where it stands."""
        key = cursor.video, backend
        size = decoder_bytes(cursor.video.table.packets.setup, len(cursor.kept))
        with self._lock:
            self._cursors[key].append(cursor)
            self._add(cursor, key, size)

    def recycle(self, cursor: Cursor, backend: Backend) -> None:
        """Keep only the decoder, for any video that is encoded in the same way."""
        packets = cursor.video.table.packets
        if packets.setup.codec in _REUSABLE and not packets.side_data:
            cursor.decoder.reset()
            key = packets.setup, backend
            with self._lock:
                self._spares[key].append(cursor.decoder)
                self._add(cursor.decoder, key, decoder_bytes(packets.setup))

    def resize(self, max_bytes: int) -> None:
        with self._lock:
            self.max_bytes = max_bytes
            self._shrink()

    def _add(self, item: Cursor | Decoder, key: Hashable, size: int) -> None:
        self._idle[item] = key, size
        self.bytes += size
        self._shrink()

    def _shrink(self) -> None:
        while self.bytes > self.max_bytes:
            self._remove(next(iter(self._idle)))

    def _remove(self, item: Cursor | Decoder) -> None:
        key, size = self._idle.pop(item)
        self.bytes -= size
        shelf = self._cursors if isinstance(item, Cursor) else self._spares
        shelf[key].remove(item)  # type: ignore[arg-type]
        if not shelf[key]:
            del shelf[key]
