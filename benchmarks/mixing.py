"""What the local shuffle costs in mixing, and in a small model's held-out loss over five seeds."""

import statistics
from pathlib import Path
from typing import Any

import torch
from torch import nn

import paimon_video as pv
from benchmarks import footage
from paimon_video.cli.footage import record_episode

TRAIN, HELD_OUT, SIDE, BATCH, SEEDS = 200, 40, 96, 32, range(5)


def dataset(table: Any, where: str) -> pv.ContiguousWindowDataset:
    query = table.scan().where(where)
    return pv.ContiguousWindowDataset(
        query, columns=["top", "action"], frame_offsets={"top": [-1, 0]}
    )


def loss_of(model: nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    frames = batch["top"].flatten(1, 2) / 127.5 - 1
    return nn.functional.mse_loss(model(frames), batch["action"][:, 0, :2])


def train(loader: pv.WindowLoader, seed: int, held_out: list[Any]) -> tuple[float, float]:
    """Train for one epoch. Return the held-out loss and the distinct episodes in a batch."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Conv2d(6, 16, 8, stride=8), nn.ReLU(), nn.Flatten(), nn.Linear(16 * (SIDE // 8) ** 2, 2)
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
    episodes = []
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        schedule.step()
        episodes.append(len(batch["episode_index"].unique()))
    with torch.no_grad():
        loss = statistics.mean(loss_of(model, batch).item() for batch in held_out)
    return loss, statistics.mean(episodes)


def run(scratch: Path) -> None:
    table = footage.table([record_episode(scratch, n) for n in range(TRAIN + HELD_OUT)], scratch)
    held_out = list(pv.WindowLoader(dataset(table, f"episode_index >= {TRAIN}"), 59))
    windows = dataset(table, f"episode_index < {TRAIN}")
    frames = len(windows) + TRAIN
    settings: dict[str, Any] = {"uniform": {"shuffle": True}, "unshuffled": {}}
    for share in (10, 30, 100):
        memory = frames * 3 * SIDE**2 // share
        settings[f"local, 1/{share} of the data"] = {"shuffle": "local", "memory": memory}
    for name, arguments in settings.items():
        loaders = [pv.WindowLoader(windows, BATCH, seed=seed, **arguments) for seed in SEEDS]
        losses, episodes = zip(*map(train, loaders, SEEDS, [held_out] * len(SEEDS)), strict=True)
        decoded = statistics.mean(loader.stats()["frames_decoded"] for loader in loaders)
        print(
            f"  {name:<26} loss {1e3 * statistics.mean(losses):.3f} "
            f"± {1e3 * statistics.stdev(losses):.3f} thousandths, "
            f"{statistics.mean(episodes):.1f} episodes a batch, "
            f"each frame decoded {decoded / frames:.2f} times",
            flush=True,
        )
