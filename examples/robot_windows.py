"""Import two-camera episodes, and read them as a behaviour-cloning policy would.

Usage: python examples/robot_windows.py TOP.mp4 WRIST.mp4   (two videos of the same length)
"""

import sys
import tempfile

import av
import numpy as np

import paimon_video as pv

top, wrist = sys.argv[1:]
with av.open(top) as container:
    frames = sum(1 for _ in container.decode(video=0))
actions = np.random.default_rng(0).random((frames, 7), np.float32)

with tempfile.TemporaryDirectory() as lake:
    episode = pv.Episode({"top": top, "wrist": wrist}, {"action": actions})
    table = pv.import_videos([episode, episode], f"{lake}/default.db/robot")

    # Each camera's previous and current frame, and the next 16 actions.
    dataset = pv.ContiguousWindowDataset(
        table,
        columns=["top", "wrist", "action"],
        frame_offsets={"top": [-1, 0], "wrist": [-1, 0], "action": range(16)},
        boundary="pad",
        decode=pv.Decode(size=(96, 96)),
    )
    for batch in pv.WindowLoader(dataset, batch_size=32, shuffle=True):
        print({name: list(value.shape) for name, value in batch.items()})
