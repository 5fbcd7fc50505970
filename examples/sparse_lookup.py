"""Each sample is a few random frames of a random clip.

Usage: python examples/sparse_lookup.py TABLE   (a table with a `video` column)
"""

import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import paimon_video as pv


class RandomFrames(Dataset):
    def __init__(self, reader: pv.FrameReader, samples: int, frames: int) -> None:
        self.reader, self.samples, self.frames = reader, samples, frames
        self.clips = reader.episodes

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> torch.Tensor:
        random = np.random.default_rng(index)
        clip = self.clips[random.integers(len(self.clips))]
        frames = np.sort(random.choice(self.reader.frames(clip), self.frames))
        return self.reader.read(clip, frames)["video"]  # Only the packets needed are fetched.


if __name__ == "__main__":
    reader = pv.FrameReader(sys.argv[1], columns=["video"], decode=pv.Decode(size=(128, 128)))
    for batch in DataLoader(RandomFrames(reader, samples=32, frames=3), 8, num_workers=2):
        print(list(batch.shape))
