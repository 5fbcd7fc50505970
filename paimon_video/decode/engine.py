"""Frames of one video to pictures, decoding as few packets as the request allows."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

from paimon_video.decode.backend import Backend, backend_of
from paimon_video.decode.convert import to_picture
from paimon_video.decode.cursor import DamageError, FalseStartError
from paimon_video.decode.images import IMAGES, ImageDecoder
from paimon_video.decode.planes import Planes
from paimon_video.decode.pool import DecoderPool
from paimon_video.decode.pyav import PyAvDecoder
from paimon_video.decode.videos import Video, Videos
from paimon_video.errors import DecodeError
from paimon_video.media.fetch import read_packets
from paimon_video.media.packets import PacketTable
from paimon_video.media.source import ByteSource
from paimon_video.options import Decode
from paimon_video.process import stop_if_asked
from paimon_video.table.cells import Encoded

_WORTH_PARKING = 12  # Packets that a fresh start would have to decode again.

_PYAV, _IMAGES = Backend(PyAvDecoder), Backend(ImageDecoder)

Outcome = Planes | DecodeError


class Next(NamedTuple):
    """What the caller knows about its next request for the same video."""

    follows: bool | None = None  # Whether it goes on where this one ends; None if unknown.
    overlap: int = 0  # It wants the last frames of this one again, this many.
    source: ByteSource | None = None  # Its own view of the video, which has read ahead.


def runs(table: PacketTable, frames: Sequence[int]) -> list[list[int]]:
    """Split sorted frames where a new start is cheaper than decoding on."""
    result: list[list[int]] = []
    stop = -1
    for frame in frames:
        if table.start_of(frame)[0] > stop:
            result.append([])
        result[-1].append(frame)
        stop = max(stop, table.stop_of(frame))
    return result


class Engine:
    """Decodes for any number of threads, through one pool of decoders."""

    def __init__(self, videos: Videos, max_decoder_bytes: int) -> None:
        self.videos = videos
        self.pool = DecoderPool(max_decoder_bytes)
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def pictures(
        self, where: Encoded, frames: Sequence[int], options: Decode, after: Next
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each of the sorted `frames` once, with its picture or why there is none."""
        left = set(frames)
        try:
            video = self.videos.open(where)
            for frame, raw in self._raw_frames(video, frames, options, after):
                left.remove(frame)
                yield frame, _converted(raw, video, options)
        except DecodeError as error:
            for frame in sorted(left):
                yield frame, error

    def _raw_frames(
        self, video: Video, frames: Sequence[int], options: Decode, after: Next
    ) -> Iterator[tuple[int, Any]]:
        table, backend = video.table, _backend_for(video, options)
        failed: dict[int, DecodeError] = {}
        for frame in frames:
            if not 0 <= frame < len(table):
                failed[frame] = DecodeError(f"the video has only {len(table)} frames")
            elif frame in table.unreadable:
                failed[frame] = DecodeError("a packet that it needs is damaged")
        has_pyav_behind = backend not in (_PYAV, _IMAGES) and not options.on_gpu
        if has_pyav_behind:
            failed |= self._check(video, [n for n in frames if n not in failed], after)
        elif options.on_gpu:
            self.videos.fallbacks.check(video.source, table.packets.setup, options.device)
        yield from failed.items()
        sound = [frame for frame in frames if frame not in failed]
        for frame, raw in self._decode(video, sound, backend, after):
            if has_pyav_behind and isinstance(raw, DecodeError):
                # The system's FFmpeg may be old: 5.1 loses frames just after an open-GOP start.
                yield from self._decode(video, [frame], _PYAV, Next())
            else:
                yield frame, raw

    def _check(self, video: Video, frames: list[int], after: Next) -> dict[int, DecodeError]:
        """Have PyAV look for damage, which torchcodec conceals without a word."""
        if not video.checked:
            video.checked = bytearray(len(video.table))
        unchecked = [frame for frame in frames if not video.checked[frame]]
        failed = {}
        for frame, raw in self._decode(video, unchecked, _PYAV, Next(after.follows)):
            if isinstance(raw, DecodeError):
                failed[frame] = raw
            else:
                video.checked[frame] = True
        return failed

    def _decode(
        self, video: Video, frames: list[int], backend: Backend, after: Next
    ) -> Iterator[tuple[int, Any]]:
        table = video.table
        todo = runs(table, frames)[::-1]
        met_damage = False
        while todo:
            stop_if_asked()
            run = todo.pop()
            last, done = run[-1], 0
            stay = not met_damage and _is_worth_staying(table, last, after)
            keep_from = last + 1 - (after.overlap if stay else 0)
            cursor = self.pool.lend(video, backend, run)
            cursor.source = after.source or video.source
            decoded_before = cursor.packets_decoded
            try:
                for item in cursor.read(
                    run, stay=stay, keep_from=keep_from, follows=bool(after.follows)
                ):
                    done += 1
                    yield item
            except FalseStartError:
                _reject_false_starts(video, run[0])
                todo += runs(table, run)[::-1]
            except DamageError as damage:
                rest = run[done:]
                spoiled = _spoiled(video, rest, damage.packet)
                if not spoiled and len(run) == 1 and not stay:  # No narrower try is left.
                    spoiled = set(rest)
                yield from ((frame, DecodeError(str(damage))) for frame in sorted(spoiled))
                # The others are tried again with only the packets they need, or else one by one.
                others = [frame for frame in rest if frame not in spoiled]
                todo += (runs(table, others) if spoiled else [[frame] for frame in others])[::-1]
                met_damage = True
            else:
                if stay and (cursor.kept or not cursor.drained):
                    self.pool.park(cursor, backend)
                else:
                    self.pool.recycle(cursor, backend)
            self.count(frames_decoded=cursor.packets_decoded - decoded_before)

    def count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)

    def totals(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()


def damage_in(video: Video, frames: Sequence[int]) -> Iterator[tuple[int, DecodeError]]:
    """Decode the sorted `frames` without converting them, and yield those that fail."""
    engine = Engine(cast(Videos, None), 0)  # Only opening a video or a GPU needs its `videos`.
    for frame, raw in engine._raw_frames(video, frames, Decode(), Next(follows=False)):
        if isinstance(raw, DecodeError):
            yield frame, raw


def _backend_for(video: Video, options: Decode) -> Backend:
    setup = video.table.packets.setup
    if setup is IMAGES:
        return _IMAGES
    if options.mode == "raw" and not (setup.pixel_format or "yuv").startswith(("yuv", "gray")):
        return _PYAV  # torchcodec gives no palette indexes, for one.
    return backend_of(options)


def _converted(raw: Any, video: Video, options: Decode) -> Outcome:
    if isinstance(raw, DecodeError):
        return raw
    try:
        return to_picture(raw, video.table.packets.orientation, options)
    except DecodeError as error:
        return error


def _is_worth_staying(table: PacketTable, last: int, after: Next) -> bool:
    """Whether to keep the decoder at `last`, at the price of its memory and a few packets."""
    if table.packets.setup is IMAGES:
        return False
    if last + 1 == len(table):
        return after.overlap > 0
    if after.follows is not None:
        return after.follows
    # A frame's packets may lie past it, so ask what the next frame would cost from its start.
    saved = table.stop_of(last + 1) - 1 - table.start_of(last + 1)[0]
    return saved >= _WORTH_PARKING


def _spoiled(video: Video, frames: list[int], packet: int) -> set[int]:
    """Return the frames that would meet the damaged `packet` even if each were read alone."""
    table = video.table
    shown = table.packet_frames.item(packet)
    (data,) = read_packets(video.source, table.packets, packet, packet + 1)
    if shown >= 0 and data and table.bitstream.is_disposable(data):
        return {shown}.intersection(frames)
    starts = ((frame, *table.start_of(frame)) for frame in frames)
    return {
        frame
        for frame, start, first_frame in starts
        if start <= packet < table.stop_of(frame) and not 0 <= shown < first_frame
    }


def _reject_false_starts(video: Video, frame: int) -> None:
    table = video.table
    while start := table.start_of(frame)[0]:
        (data,) = read_packets(video.source, table.packets, start, start + 1)
        if not data or not table.bitstream.is_false_start(data):
            return
        table.reject_start(start)
