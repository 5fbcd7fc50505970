"""Import a diffusion_policy replay buffer, such as Push-T's.

Usage: python examples/diffusion_policy_zarr.py STORE.zarr TABLE "the task's text"
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import zarr

import paimon_video as pv

store, location, task = sys.argv[1:]
buffer = zarr.open_group(store, mode="r")
edges = [0, *buffer["meta/episode_ends"][:]]  # All episodes lie end to end in each array.


def episode(number, rows):
    frames = buffer["data/img"][rows].astype(np.uint8)  # Push-T keeps 0 to 255 as floats.
    return pv.Episode(
        {"observation.image": frames},
        {"observation.state": buffer["data/state"][rows], "action": buffer["data/action"][rows]},
        task=task,
        id=f"{Path(store).name}/{number}",
    )


spans = enumerate(itertools.pairwise(edges))
table = pv.import_videos((episode(n, slice(*span)) for n, span in spans), location, fps=10)
print(f"{table.name} has {len(pv.episodes(table))} episodes.")
