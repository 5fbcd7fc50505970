"""Made-up robot episodes for the demo: two cameras watch a ball that the actions move."""

from pathlib import Path

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from paimon_video.ingest.videos import Episode
from paimon_video.media.compat import reformat

_SIDE, _FRAMES = 96, 60


def record_episode(folder: Path, number: int) -> Episode:
    random = np.random.default_rng(number)
    turn = np.arange(_FRAMES)[:, None] * random.uniform(0.05, 0.2, 3) + random.uniform(0, 6, 3)
    position = (0.7 * np.sin(turn)).astype(np.float32)
    views = {"top": position[:, [0, 1]], "side": position[:, [0, 2]]}
    videos = {camera: folder / f"{camera}-{number}.mp4" for camera in views}
    for camera, track in views.items():
        background = random.integers(20, 130, 3)
        _encode(videos[camera], [_draw(x, y, background) for x, y in track])
    return Episode(videos, {"action": position})


def _draw(x: float, y: float, background: NDArray[np.int64]) -> NDArray[np.uint8]:
    axis = np.linspace(-1, 1, _SIDE)
    distance = np.hypot(axis[None, :] - x, axis[:, None] - y)
    ball = np.clip((0.25 - distance) * 30, 0, 1)[..., None]
    picture: NDArray[np.uint8] = (ball * (250, 170, 40) + (1 - ball) * background).astype(np.uint8)
    return picture


def _encode(path: Path, pictures: list[NDArray[np.uint8]]) -> None:
    reformatter = VideoReformatter()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", rate=30, options={"g": "10"})
        stream.width = stream.height = _SIDE
        for picture in pictures:
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            container.mux(
                stream.encode(reformat(reformatter, frame, frame.width, frame.height, "yuv420p"))
            )
        container.mux(stream.encode())
