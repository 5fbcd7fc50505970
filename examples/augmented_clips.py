"""Labelled clips, randomly cropped, flipped and normalized, as DALI's video reader gives them.

Usage: python examples/augmented_clips.py LIST_OR_FOLDER [cpu|cuda]
"""

import sys
import tempfile

import paimon_video as pv

source, device = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else "cpu"

with tempfile.TemporaryDirectory() as lake:
    dataset = pv.ContiguousWindowDataset(
        pv.import_file_list(source, f"{lake}/default.db/clips"),
        columns=["video", "label"],
        frame_offsets={"video": range(0, 16, 2)},  # DALI: sequence_length=8, stride=2
        stride=16,  # DALI: step=16
        decode=pv.Decode(device=device, size=128),
        augment=pv.Augment(
            crop=112, flip=0.5, mean=(0.43, 0.39, 0.38), std=(0.23, 0.22, 0.22), layout="CTHW"
        ),
        frame_metadata=True,
    )
    for batch in pv.WindowLoader(dataset, batch_size=4, shuffle="local", device=device):
        print(
            f"{list(batch['video'].shape)} labels {batch['label'][:, 0].tolist()}",
            f"from frames {batch['video_frame_index'][:, 0].tolist()}",
            f"at x {batch['crop_x'].tolist()} flipped {batch['flipped'].tolist()}",
        )
