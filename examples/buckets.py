"""Batches for a generator: each of one shape and length, with a batch size of its own.

Usage: python examples/buckets.py TABLE
"""

import sys

import paimon_video as pv

table, buckets, sizes = pv.open_table(sys.argv[1]), {}, {}
videos = pv.episodes(table).to_pandas()
for (is_wide, is_long), own in videos.groupby(
    [videos.video_width > videos.video_height, videos.seconds >= 4]
):
    name = f"{'wide' if is_wide else 'tall'} {'long' if is_long else 'short'}"
    rows = table.scan().where(f"episode_index IN ({', '.join(map(str, own.episode_index))})")
    decode = pv.Decode(size=(72, 128) if is_wide else (128, 72), fit="crop")
    buckets[name] = pv.ClipDataset(rows, frames=32 if is_long else 8, fps=8, decode=decode)
    sizes[name] = 2 if is_long else 8

for batch in pv.WindowLoader(pv.Mixture(buckets), sizes, shuffle=True):
    print(batch["dataset"][0], list(batch["video"].shape))
