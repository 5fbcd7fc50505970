"""A stretch of a video's sound, placed by its timestamps and resampled."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from paimon_video.errors import DecodeError
from paimon_video.media.codec import check_memory, make_packet
from paimon_video.media.sound_track import Listed, SoundTrack
from paimon_video.media.source import ByteSource, Remembering, open_stream
from paimon_video.options import Audio
from paimon_video.runtime.threads import stop_if_asked

Wave = NDArray[np.float32]  # [channels, samples]

# Seconds that a decoder must hear first, to give what it would in a plain decode.
_RUN_IN = {"aac": 0.07, "opus": 0.2}
_USUAL_RUN_IN = 0.4  # An MP3 packet may keep its bits in a dozen packets before it.
_MARGIN = 64  # Samples on each side, for the resampler's filter.
_JUMP = 0.003  # Seconds. Timestamps closer than this to the count of samples were only rounded.
_SEEKS_BACK = 0, 5, 60  # Seconds. A seek may land late.


class _Piece(NamedTuple):
    seconds: float
    frame: av.AudioFrame


def read_sound(
    listed: Listed, fetched: Remembering, start: float, count: int, audio: Audio
) -> Wave | None:
    """Return `count` samples from `start` seconds of the file on, or None if it has no sound."""
    if not listed.has_sound:
        return None
    low, high = start - _MARGIN / audio.rate, start + (count + _MARGIN) / audio.rate
    try:
        if (track := listed.track) is None:
            pieces, begin = _demuxed(fetched.source, low, high), low
        else:
            pieces = list(_from_packets(track, fetched, low, high))
            begin = track.begin / track.ticks_a_second
        wave = np.zeros((audio.channels, count), np.float32)
        if pieces:
            found = _resampled(_laid_out(pieces, low, high, begin), audio)[:, _MARGIN:][:, :count]
            wave[:, : found.shape[1]] = found
        return wave
    except (av.FFmpegError, ValueError) as error:
        check_memory(error)
        if isinstance(error, DecodeError):
            raise
        raise DecodeError(f"its sound is damaged ({error})") from error


def _from_packets(
    track: SoundTrack, fetched: Remembering, low: float, high: float
) -> Iterator[_Piece]:
    run_in = 0 if track.codec.startswith("pcm") else _RUN_IN.get(track.codec, _USUAL_RUN_IN)
    ticks = np.array([low - run_in, low, high]) * track.ticks_a_second
    first, needed, stop = track.times.searchsorted(ticks, "right").tolist()
    own = slice(max(min(first - 1, needed - 3 if run_in else first), 0), stop)
    decoder: Any = av.CodecContext.create(track.codec, "r")
    decoder.options = {"flags2": "+skip_manual"}  # So a frame always begins where its packet does.
    decoder.extradata, decoder.sample_rate = track.extradata or None, track.rate
    decoder.layout, decoder.thread_count = f"{track.channels}c", 1
    packets = _fetch(fetched, track.positions[own].tolist(), track.sizes[own].tolist())
    for number, (data, seconds) in enumerate(
        zip(packets, track.seconds(own), strict=True), own.start
    ):
        is_heard = number >= needed - 1
        with contextlib.nullcontext() if is_heard else contextlib.suppress(av.InvalidDataError):
            for frame in decoder.decode(make_packet(data, number)):
                if is_heard:
                    yield _Piece(seconds, frame)


def _fetch(fetched: Remembering, positions: list[int], sizes: list[int]) -> Iterator[bytes]:
    """Sound lies in small chunks between the pictures, whose bytes are not fetched again."""
    after = 0
    for number, (position, size) in enumerate(zip(positions, sizes, strict=True)):
        if (data := fetched.known(position, size)) is None:
            after, end = max(after, number + 1), position + size
            while after < len(sizes) and positions[after] == end:
                after, end = after + 1, end + sizes[after]
            data = fetched.source.read(position, end - position)[:size]
        if len(data) < size:
            raise DecodeError("its sound is cut short")
        yield data


def _demuxed(source: ByteSource, low: float, high: float) -> list[_Piece]:
    early = low - _USUAL_RUN_IN
    for back in (*(seconds for seconds in _SEEKS_BACK if early - seconds > 0), None):
        with open_stream(source.buffered(256 << 10)) as (container, _):
            stream = container.streams.audio[0]
            if stream.codec_context is None:
                raise DecodeError("FFmpeg has no decoder for its sound")
            stream.codec_context.thread_count = 1
            if back is not None:
                try:
                    container.seek(int((early - back) * av.time_base))
                except av.FFmpegError:
                    continue
            pieces = _decode_until(container.demux(stream), early, high)
            if back is None or (pieces and pieces[0].seconds <= low - _USUAL_RUN_IN / 2):
                break
    return [piece for piece in pieces if piece.seconds + _length(piece.frame) > low]


def _decode_until(packets: Iterable[Any], early: float, high: float) -> list[_Piece]:
    """Decode from the packet that is playing at `early`."""
    pieces: list[_Piece] = []
    waiting: list[Any] = []
    for packet in packets:
        stop_if_asked()
        if packet.pts is not None and packet.pts * packet.time_base <= early:
            waiting = [packet]
            continue
        for each in (*waiting, packet):
            is_running_in = not pieces or pieces[-1].seconds < early + _USUAL_RUN_IN / 2
            with (
                contextlib.suppress(av.InvalidDataError)
                if is_running_in
                else contextlib.nullcontext()
            ):
                for frame in each.decode():
                    follows = pieces[-1].seconds + _length(pieces[-1].frame) if pieces else 0.0
                    pieces.append(_Piece(follows if frame.pts is None else frame.time, frame))
        waiting = []
        if pieces and pieces[-1].seconds >= high:
            break
    return pieces


def _length(frame: av.AudioFrame) -> float:
    return frame.samples / frame.sample_rate


def _laid_out(pieces: list[_Piece], low: float, high: float, begin: float) -> av.AudioFrame:
    """Return one frame from `low` to `high`, which is silent wherever no piece is."""
    model = pieces[0].frame
    rate, channels = model.sample_rate, model.layout.nb_channels
    line, place = np.zeros((channels, int((high - low) * rate) + 1), np.float32), None
    for seconds, frame in pieces:
        if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
            raise DecodeError("its sound changes its rate or its channels")
        stated = round((seconds - low) * rate)
        place = stated if place is None or abs(stated - place) > _JUMP * rate else place
        part = _floats(frame, channels)[:, max(-place, 0) : max(line.shape[1] - place, 0)]
        line[:, max(place, 0) :][:, : part.shape[1]] = part
        place += frame.samples
    line[:, : max(round((begin - low) * rate), 0)] = 0
    whole = av.AudioFrame(format="fltp", layout=f"{channels}c", samples=line.shape[1])
    for plane, samples in zip(whole.planes, line, strict=True):
        np.frombuffer(plane, np.float32, len(samples))[:] = samples  # type: ignore[call-overload]
    whole.sample_rate = rate
    return whole


def _floats(frame: av.AudioFrame, channels: int) -> Wave:
    samples = frame.to_ndarray()
    samples = samples if frame.format.is_planar else samples.reshape(-1, channels).T
    if samples.dtype.kind == "f":
        return samples  # type: ignore[return-value]
    full = 2.0 ** (8 * samples.itemsize - 1)
    return np.asarray(samples / full - (1 if samples.dtype.kind == "u" else 0), np.float32)


def _resampled(frame: av.AudioFrame, audio: Audio) -> Wave:
    resampler = av.AudioResampler("fltp", f"{audio.channels}c", audio.rate)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([each.to_ndarray() for each in frames], axis=1, dtype=np.float32)
