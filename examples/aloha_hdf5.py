"""Import ALOHA's HDF5 episodes. Run it again any day: it adds only the new files.

Usage: python examples/aloha_hdf5.py FOLDER TABLE "the task's text"
"""

import io
import sys
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import paimon_video as pv

JOINTS = "waist", "shoulder", "elbow", "forearm_roll", "wrist_angle", "wrist_rotate", "gripper"
NAMES = [f"{side}_{joint}" for side in ("left", "right") for joint in JOINTS]


def frames_of(images):
    if images.ndim == 4:
        return images  # Raw frames, which are read from the file as they are encoded.
    # Each row is a JPEG, padded with zeros. ALOHA hands RGB to OpenCV, which takes it for BGR.
    return (np.asarray(Image.open(io.BytesIO(row)))[..., ::-1] for row in images)


def episodes(folder, task):
    for path in sorted(folder.glob("*.hdf5"), key=lambda path: (len(path.name), path.name)):
        with h5py.File(path) as file:
            cameras = file["observations/images"].items()
            yield pv.Episode(
                {f"observation.images.{name}": frames_of(images) for name, images in cameras},
                {"observation.state": file["observations/qpos"], "action": file["action"]},
                task=task,
                id=f"{folder.name}/{path.name}",
            )


folder, location, task = sys.argv[1:]
table = pv.import_videos(
    episodes(Path(folder).resolve(), task),
    location,
    fps=50,
    robot_type="aloha",
    names={"observation.state": NAMES, "action": NAMES},
)
print(f"{table.name} has {len(pv.episodes(table))} episodes.")
