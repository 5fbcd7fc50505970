"""Compute a value for each frame on Ray, and add it as a column: `ray_inference.py LOCATION`."""

import sys

import numpy as np
import pyarrow as pa
from pypaimon.schema.data_types import AtomicType
from pypaimon.schema.schema_change import SchemaChange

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

# Paimon writes the new column to files of its own, so no video is rewritten.
if "brightness" not in table.raw_table.field_names:
    column = SchemaChange.add_column("brightness", AtomicType("DOUBLE"))
    table.catalog.alter_table(table.identifier, [column])
ids = table.scan().select(KEYS).with_row_id().to_arrow()
builder = pv.open_table(location).raw_table.new_batch_write_builder()
update = builder.new_update().with_update_type(["brightness"])
builder.new_commit().commit(update.update_by_arrow_with_row_id(ids.join(values, KEYS)))
print(f"Wrote the brightness of {len(values)} frames.")
