"""Find each episode's frames in its videos, once and as integers, and check them."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from paimon_video.decode.pool import DecoderPool
from paimon_video.decode.video_decoder import damage_in
from paimon_video.decode.videos import Video
from paimon_video.errors import DataError, DecodeError, PaimonVideoError
from paimon_video.lerobot.layout import Dataset, SourceEpisode
from paimon_video.media.fetch import read_joined
from paimon_video.writing.files import VideoFile, opened_video
from paimon_video.writing.spread import Spread

_BLANK = bytes(64)
_TINY_PICTURE = 3 * 128 * 128  # Checking such videos is mostly Python, which threads slow down.
_DECODER_BYTES = 256 << 20
_RATE_TOLERANCE = 0.002  # 29.97 passes for 30.


class Placed(NamedTuple):
    """One camera of one episode."""

    file: VideoFile
    first_frame: int
    size: tuple[int, int]
    digest: bytes  # Of its packets, whichever file they are in.


Outcome = Placed | PaimonVideoError


def place_videos(
    dataset: Dataset, *, deep: bool, allow_extra_frames: bool, spread: Spread
) -> dict[tuple[int, str], Outcome]:
    """Return, by episode number and camera, where its frames are or what is wrong with them."""
    sharing: defaultdict[tuple[str, Path], list[SourceEpisode]] = defaultdict(list)
    for episode in dataset.episodes:
        for camera, segment in episode.videos.items():
            sharing[camera, segment.path].append(episode)
    place = functools.partial(_place, dataset.meta.info["fps"], deep, allow_extra_frames)
    features = dataset.meta.info["features"]
    largest = max((math.prod(features[camera]["shape"]) for camera, _ in sharing), default=0)
    threads = None if deep or largest > _TINY_PICTURE else 1
    files = [(*key, episodes) for key, episodes in sharing.items()]
    results = spread(place, files, "Checking", threads)
    return _with_sizes_checked({key: value for part in results for key, value in part.items()})


def _place(
    fps: float, deep: bool, allow_extra: bool, shared: tuple[str, Path, list[SourceEpisode]]
) -> dict[tuple[int, str], Outcome]:
    camera, path, episodes = shared
    episodes = sorted(episodes, key=lambda episode: episode.videos[camera].start)
    found: dict[tuple[int, str], Outcome] = {}
    try:
        with opened_video(str(path)) as (file, source, table):
            video, pool = Video(source, table), DecoderPool(_DECODER_BYTES)
            firsts = _first_frames(file.seconds, camera, episodes, fps, allow_extra)
            for episode, first in zip(episodes, firsts, strict=True):
                found[episode.number, camera] = (
                    DataError(f"{first} ({path})")
                    if isinstance(first, str)
                    else _checked(file, video, range(first, first + episode.length), deep, pool)
                )
    except PaimonVideoError as error:
        return {(episode.number, camera): error for episode in episodes}
    return found


def _first_frames(
    seconds: NDArray[np.float64],
    camera: str,
    episodes: Sequence[SourceEpisode],
    fps: float,
    allow_extra: bool,
) -> Iterator[int | str]:
    """Yield each episode's first frame, or its problem.

    LeRobot's timestamps are sums of floats, and drift. So an episode that begins where the one
    before it ends takes the next frame, whatever the time has come to.
    """
    half = 0.5 / fps
    previous_end, next_frame, drift, is_flush = 0.0, 0, 0.0, True
    for episode in episodes:
        (_, start, end), length = episode.videos[camera], episode.length
        nearest, stop = np.searchsorted(seconds, [start - half, (end or 0) - half]).tolist()
        follows = is_flush and abs(start - previous_end) < half
        first, drift = (next_frame, drift) if follows else (nearest, 0.0)
        count = len(seconds) if end is None else round((end - start) * fps)
        if end is not None and stop - nearest == length:  # The file has pauses between episodes.
            count = length
        count = min(count, len(seconds) - first)
        times = seconds[first : first + min(count, length)] - (seconds[0] if end is None else start)
        # A file with a frame for each row and no more can be read in only one way.
        odd = None if end is None and count == length else _out_of_step(times - drift, fps)
        if odd is not None:
            yield f"its frame {odd} is missing or out of step with {fps:g} fps"
        elif first < next_frame:
            yield f"its frames from {first} on also belong to the episode before"
        elif count < length or (count > length and not allow_extra):
            hint = ". To leave the last ones out, pass allow_extra_frames=True" * (count > length)
            yield f"it has {max(count, 0)} frames for {length} rows{hint}"
        else:
            yield first
        is_flush, previous_end = odd is None and count == length, end or 0
        next_frame = first + len(times) if odd is None else 0
        drift = float(times[0]) if len(times) else 0.0


def _out_of_step(times: NDArray[np.float64], fps: float) -> int | None:
    """Return the first of the frames at `times` that is not where a row's timestamp points."""
    steps = np.arange(len(times))
    is_late = np.abs(np.diff(times, prepend=-1 / fps) * fps - 1) >= 0.5
    is_adrift = np.abs((times - times[:1]) * fps - steps) >= 0.5 + _RATE_TOLERANCE * steps
    return next(iter(np.flatnonzero(is_late | is_adrift).tolist()), None)


def _checked(
    file: VideoFile, video: Video, frames: range, deep: bool, pool: DecoderPool
) -> Outcome:
    """Decode the first frame and those whose packets look wrong; if `deep`, all."""
    table, digest = video.table, xxhash.xxh3_128()
    packets = table.frame_packets[frames.start : frames.stop]
    start, stop = int(packets.min()), int(packets.max()) + 1
    suspects = {frames.start}
    for first, data, ends in read_joined(video.source, table.packets, start, stop):
        shown, starts = table.packet_frames[first : first + len(ends)], np.r_[0, ends[:-1]]
        is_own = (shown >= frames.start) & (shown < frames.stop)
        for begin, end in [(0, len(data))] if is_own.all() else np.c_[starts, ends][is_own]:
            digest.update(memoryview(data)[begin:end])
        is_sound = table.bitstream.look_whole(np.frombuffer(data, np.uint8), starts, ends)
        if _BLANK in data:
            is_sound &= [data.find(_BLANK, *span) < 0 for span in np.c_[starts, ends].tolist()]
        suspects.update(shown[is_own & ~is_sound].tolist())
    for frame, error in damage_in(video, frames if deep else sorted(suspects), pool):
        return DecodeError(
            f"its frame {frame - frames.start} cannot be decoded: {error} ({file.path})"
        )
    setup = table.packets.setup
    return Placed(file, frames.start, (setup.height, setup.width), digest.digest())


def _with_sizes_checked(found: dict[tuple[int, str], Outcome]) -> dict[tuple[int, str], Outcome]:
    placed = {key: value for key, value in found.items() if isinstance(value, Placed)}
    sizes: defaultdict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
    for (_, camera), value in placed.items():
        sizes[camera][value.size] += 1
    for (number, camera), value in placed.items():
        if value.size != (usual := sizes[camera].most_common(1)[0][0]):
            found[number, camera] = DataError(
                f"its frames are {list(value.size)}, and those of other episodes {list(usual)}"
            )
    return found
