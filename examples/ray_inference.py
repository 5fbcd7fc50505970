"""Compute a value for each frame on Ray, and add it as a column: `ray_inference.py LOCATION`."""

import sys

import numpy as np
import pyarrow as pa

import paimon_video as pv
from paimon_video.integrations.ray import read_windows

KEYS = ["episode_index", "frame_index"]


def infer(batch):
    brightness = batch["video"].mean(axis=(1, 2, 3, 4), dtype=np.float64)  # A model goes here.
    return {key: batch[key] for key in KEYS} | {"brightness": brightness}


location = sys.argv[1]
table = pv.open_table(location)
frames = read_windows(pv.ContiguousWindowDataset(table, columns="video"))
results = frames.map_batches(infer, batch_size=None).iter_batches(batch_format="pyarrow")
values = pa.concat_tables(results)

pv.set_columns(table, values)  # One snapshot, and no video is rewritten.
print(f"Wrote the brightness of {len(values)} frames.")
