"""The videos of an exported dataset: copied where that is exact, and else encoded."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paimon_video.arrays import Int64s
from paimon_video.errors import DataError, DecodeError
from paimon_video.lerobot.dataset_files import DatasetFiles
from paimon_video.lerobot.remux import remux
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.storage.encoded import NULL
from paimon_video.writing.encoder import Encoding

_FRAMES_AT_ONCE = 16
_GOP, _CRF = 2, 18  # LeRobot's GOP, at a quality that adds little to the first encoding's loss.


@dataclass
class _Stretch:
    """Episodes that go into one file."""

    episodes: list[int]
    video: int
    frames: range | None  # None unless they follow one another in that video.


class CameraExport:
    def __init__(self, reader: RowReader, camera: str, files: DatasetFiles, fps: float) -> None:
        if "/" in camera or camera in (".", ".."):
            raise DataError(f"The column {camera!r} cannot name a folder of videos.")
        self._reader, self._index, self._camera = reader, reader.index, camera
        self._files, self._fps = files, fps
        self.encoded: dict[int, str] = {}  # For each episode that was not copied, why.

    def places(self) -> Iterator[tuple[int, float, float]]:
        """Write the files as they are needed. Yield each episode's file, start and end."""
        for number, stretch in enumerate(self._stretches()):
            start = self._write(stretch, self._files.video_path(self._camera, number))
            for length in self._index.sequences.lengths[stretch.episodes].tolist():
                yield number, start / self._fps, (start + length) / self._fps
                start += length

    def _stretches(self) -> Iterator[_Stretch]:
        last = self._stretch_of(0)
        for own in map(self._stretch_of, range(1, len(self._index.sequences.lengths))):
            if (
                self._files.shares_videos
                and last.frames
                and own.frames
                and (own.video, own.frames.start) == (last.video, last.frames.stop)
            ):
                last.episodes += own.episodes
                last.frames = range(last.frames.start, own.frames.stop)
            else:
                yield last
                last = own
        yield last

    def _stretch_of(self, episode: int) -> _Stretch:
        positions = self._index.sequences.positions_in(episode)
        videos, frames = self._index.locate(self._camera, positions)
        if (videos == NULL).any():
            where = self._index.describe(self._camera, positions[videos == NULL].item(0))
            raise DataError(f"LeRobot needs a frame in every row, and the one at {where} is NULL.")
        is_run = (videos == videos[0]).all() and (np.diff(frames) == 1).all()
        span = range(frames.item(0), frames.item(-1) + 1) if is_run else None
        return _Stretch([episode], videos.item(0), span)

    def _write(self, stretch: _Stretch, path: Path) -> int:
        """Return the frame of the file at which the stretch begins."""
        path.parent.mkdir(parents=True, exist_ok=True)
        positions = np.concatenate(list(map(self._index.sequences.positions_in, stretch.episodes)))
        why = "its rows do not show one frame after another"
        if stretch.frames:
            try:
                video = self._reader.open_video(self._camera, stretch.video)
                return remux(video, stretch.frames, self._fps, path, self._files.shares_videos)
            except DecodeError as error:
                why = str(error)
        if self._camera in self._index.selection.depths:
            where = self._index.describe(self._camera, positions.item(0))
            raise DecodeError(f"Cannot copy the depth at {where}: {why}. Transcode it first.")
        read_rows(self._reader, [self._camera], positions[:1])  # Names the row if it is unreadable.
        encoding = Encoding(self._codec(stretch.video), _GOP, _CRF)
        threads = os.cpu_count() or 1
        encoding.encode(self._pictures(positions), self._fps, path, threads=threads, measure=False)
        self.encoded |= dict.fromkeys(stretch.episodes, why)
        return 0

    def _codec(self, video: int) -> str:
        """The video's own if possible, so that the dataset's files stay alike."""
        table = self._reader.open_video(self._camera, video).table
        is_even = not any(side % 2 for side in table.upright_size)
        codec = table.packets.setup.codec
        return codec if codec == "hevc" or (codec == "av1" and is_even) else "h264"

    def _pictures(self, positions: Int64s) -> Iterator[NDArray[Any]]:
        shape = None
        for start in range(0, len(positions), _FRAMES_AT_ONCE):
            own = positions[start : start + _FRAMES_AT_ONCE]
            pictures = read_rows(self._reader, [self._camera], own, True)[self._camera].numpy()
            if pictures.shape[1:] != (shape := shape or pictures.shape[1:]):
                where = self._index.describe(self._camera, own.item(0))
                raise DataError(f"The frames change their size at {where}. Transcode them first.")
            yield from pictures
