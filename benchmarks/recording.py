"""Recording two raw 640×480 cameras, in rows a second. Needs LeRobot's environment."""

import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import paimon_video as pv
from benchmarks import footage, measure

os.environ["HF_HUB_OFFLINE"] = "1"

EPISODES, FRAMES, FPS, SIZE = 3, 100, 30, (640, 480)
ROWS = EPISODES * FRAMES
# LeRobot's ways to record: through PNG files, as by default, and straight into the encoder.
WAYS = {
    "LeRobot, image threads": {"image_writer_threads": 4 * len(footage.CAMERAS)},
    "LeRobot, streaming": {"streaming_encoding": True, "encoder_drop_on_full": False},
}


def run(scratch: Path) -> None:
    from lerobot.configs.video import RGBEncoderConfig
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    cameras = {
        f"observation.images.{name}": [
            picture.to_ndarray(format="rgb24") for picture in footage.pictures(clip, *SIZE)[:FRAMES]
        ]
        for name, clip in footage.CAMERAS.items()
    }
    actions = np.random.default_rng(0).random((FRAMES, 14), np.float32)
    video = {"dtype": "video", "shape": (*SIZE[::-1], 3), "names": ["height", "width", "channels"]}
    features = {"action": {"dtype": "float32", "shape": (14,), "names": None}}
    features |= dict.fromkeys(cameras, video)
    same = RGBEncoderConfig(
        "h264", g=2, crf=23, fast_decode=1, extra_options={"bf": 0, "sc_threshold": 0}
    )

    def theirs(way: dict[str, Any]) -> int:
        root = Path(tempfile.mkdtemp(dir=scratch)) / "new"
        dataset = LeRobotDataset.create("bench/mark", FPS, features, root, rgb_encoder=same, **way)
        for _ in range(EPISODES):
            for step, action in enumerate(actions):
                frame = {name: frames[step] for name, frames in cameras.items()}
                dataset.add_frame(frame | {"action": action, "task": "watch"})
            dataset.save_episode()
        dataset.finalize()
        return ROWS

    def ours() -> int:
        episodes = [pv.Episode(cameras, {"action": actions}, task="watch")] * EPISODES
        location = Path(tempfile.mkdtemp(dir=scratch)) / "default.db/robot"
        pv.import_videos(episodes, location, fps=FPS, progress=False)
        return ROWS

    runs = {name: lambda way=way: theirs(way) for name, way in WAYS.items()}
    rates = measure.rates(runs | {"ours": ours}, rounds=3)
    for name in WAYS:
        measure.report(f"against {name}", rates["ours"] / rates[name], 1.5)
