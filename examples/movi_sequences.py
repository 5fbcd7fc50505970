"""MOVi's TFRecord files to aligned, cropped and flipped video, masks and normals.

Usage: python examples/movi_sequences.py FILE.tfrecord ...   (needs `pip install tfrecord`)
"""

import sys
import tempfile

from tfrecord.reader import tfrecord_loader

import paimon_video as pv

# Each of these holds 24 PNG images in a record.
FEATURES = {"video": "byte", "segmentations": "byte", "normal": "byte"}

records = (record for path in sys.argv[1:] for record in tfrecord_loader(path, None, FEATURES))

with tempfile.TemporaryDirectory() as lake:
    exact = pv.Decode(mode="raw")  # Instance ids and 16-bit values, as they are stored.
    dataset = pv.ContiguousWindowDataset(
        pv.import_records(records, f"{lake}/default.db/movi"),
        window_size=6,
        stride=6,
        decode={"video": pv.Decode(), "segmentations": exact, "normal": exact},
        augment=pv.Augment(crop=48, flip=0.5, mean=0.5, std=0.5),
    )
    for batch in pv.WindowLoader(dataset, batch_size=4, shuffle=True):
        print({name: (list(batch[name].shape), str(batch[name].dtype)) for name in FEATURES})
