"""Read captioned segments with their sound, from EPIC-Kitchens' labels.

Usage: python examples/captions.py TABLE

TABLE and TABLE__segments come from: paimon-video import videos --labels EPIC_100_train.csv TABLE
"""

import sys

import paimon_video as pv

segments = pv.open_table(f"{sys.argv[1]}__segments").scan()
clips = pv.ClipDataset(
    sys.argv[1],
    columns=["video"],
    segments=segments.select(["episode_index", "start", "end", "narration"]),
    frames=8,
    fps=8,  # One second, somewhere within each segment.
    audio=pv.Audio(rate=16000),
    decode=pv.Decode(size=(112, 112), fit="crop"),
)
for batch in pv.WindowLoader(clips, 4, shuffle=True):
    print(list(batch["video"].shape), list(batch["audio"].shape), batch["narration"])
