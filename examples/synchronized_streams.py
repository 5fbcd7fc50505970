"""Frame t of every camera, then t+1, as volumetric capture needs them.

Usage: python examples/synchronized_streams.py CAMERA.mp4 ...   (videos of one size)
"""

import sys
import tempfile

import paimon_video as pv

with tempfile.TemporaryDirectory() as lake:
    table = pv.import_videos(sys.argv[1:], f"{lake}/default.db/rig")  # An episode for each camera.
    for time, views in enumerate(pv.FrameReader(table).stream(columns=["video"])):
        pictures = views["video"]  # uint8 [cameras, 3, H, W]
        print(f"t={time} {list(pictures.shape)} brightness {pictures.float().mean():.1f}")
