"""Train one policy on two different robots, and resume it in the middle of an epoch.

Usage: python examples/cotraining.py ARM BIMANUAL CHECKPOINT [--steps N]

Both tables have `state`, `action` and `idle`. ARM has the camera `top`, and BIMANUAL has `head` and
`wrist`. Their rates and widths differ. Run it again, and it goes on.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import paimon_video as pv

parser = argparse.ArgumentParser()
parser.add_argument("arm")
parser.add_argument("bimanual")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--steps", type=int, help="stop after this many, as a pre-empted job would")
arguments = parser.parse_args()
HORIZON = 8


def windows(table: str, cameras: list[str]) -> pv.ContiguousWindowDataset:
    return pv.ContiguousWindowDataset(
        pv.pin(table, "cotraining"),  # A resumed job must find the same rows.
        columns=[*cameras, "state", "action"],
        frame_offsets={"action": range(HORIZON)},
        boundary="pad",
        anchors="idle = false",  # Idle rows begin no sample, but still fill the action chunks.
        augment=pv.Augment(crop=32, scale=(0.8, 1), color=0.2, mean=0.5, std=0.5),
    )


def relative(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {"action": batch["action"] - batch["state"]}


robots = pv.Mixture(
    {"arm": windows(arguments.arm, ["top"]), "two": windows(arguments.bimanual, ["head", "wrist"])},
    weights={"arm": 3, "two": 1},
    rename={"two": {"head": "top"}},
)
stats = pv.compute_stats(robots, transform=relative)
width = len(stats["action"]["mean"])
# Each robot is normalized by its own statistics, filled up to the common width.
means, stds = {}, {}
for name, own in stats["datasets"].items():
    mean, std = (torch.tensor(own["action"][key]).float() for key in ("mean", "std"))
    means[name] = nn.functional.pad(mean, (0, width - len(mean)))
    stds[name] = nn.functional.pad(std, (0, width - len(std)), value=1)

loader = pv.WindowLoader(robots, batch_size=16, shuffle="local")
model = nn.Sequential(nn.Flatten(), nn.Linear(2 * 3 * 32 * 32, HORIZON * width))
optimizer = torch.optim.Adam(model.parameters(), 1e-5)
parts = {"model": model, "optimizer": optimizer, "loader": loader}
if arguments.checkpoint.exists():
    for name, state in torch.load(arguments.checkpoint).items():
        parts[name].load_state_dict(state)

seen = []
for step, batch in enumerate(loader, 1):
    mean, std = (torch.stack([own[name] for name in batch["dataset"]]) for own in (means, stds))
    target = (relative(batch)["action"] - mean[:, None]) / std[:, None]
    counts = ~(batch["action_is_absent"] | batch["action_is_pad"][..., None])
    predicted = model(torch.cat([batch["top"], batch["wrist"]], 1)).view_as(target)
    loss = (predicted - target)[counts].square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    seen += zip(batch["dataset"], batch["frame_index"].tolist(), strict=True)
    print(f"loss {loss:.3f}")
    if step == arguments.steps:
        break

torch.save({name: part.state_dict() for name, part in parts.items()}, arguments.checkpoint)
print("shares", loader.stats()["shares"])
