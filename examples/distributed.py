"""Train on several processes, with a checkpoint that resumes in the middle of an epoch.

Usage: torchrun --nproc-per-node 2 examples/distributed.py TABLE CHECKPOINT [--steps N]

TABLE has a `video` column. Run it again, with any number of processes, and it goes on.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import paimon_video as pv

parser = argparse.ArgumentParser()
parser.add_argument("table")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--steps", type=int, help="stop after this many, as a pre-empted job would")
arguments = parser.parse_args()

dist.init_process_group("gloo")
dataset = pv.ContiguousWindowDataset(
    arguments.table, columns=["video"], window_size=2, decode=pv.Decode(size=(32, 32))
)
# The rank and the world size come from torch.distributed. On GPUs, add device=.
loader = pv.WindowLoader(dataset, batch_size=8, shuffle="local")

model = nn.parallel.DistributedDataParallel(nn.Conv2d(3, 3, 3, padding=1))
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if arguments.checkpoint.exists():
    for name, state in torch.load(arguments.checkpoint).items():
        parts[name].load_state_dict(state)


def train() -> None:
    steps = 0
    for epoch in range(loader.state_dict()["epoch"], arguments.epochs):
        for batch in loader:
            frames = batch["video"] / 255
            loss = nn.functional.mse_loss(model(frames[:, 0]), frames[:, 1])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen = torch.stack([batch["episode_index"], batch["frame_index"]], 1).tolist()
            print(f"rank {dist.get_rank()} epoch {epoch} loss {loss:.4f} on {seen}\n", end="")
            if (steps := steps + 1) == arguments.steps:
                return


train()
if dist.get_rank() == 0:  # One rank's state resumes them all.
    unfinished = arguments.checkpoint.with_suffix(".part")
    torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
    os.replace(unfinished, arguments.checkpoint)
dist.destroy_process_group()
