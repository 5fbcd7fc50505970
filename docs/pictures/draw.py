"""Draw the manual's pictures from what the library really does: `python docs/pictures/draw.py`."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import paimon_video as pv
from paimon_video.cli.footage import record_episode

HERE = Path(__file__).parent
BLUE, GREY = "#1f6fb2", "#e3e5e8"
EPISODES, FRAMES = 6, 60


def windows(table: object) -> None:
    offsets, anchor, rows = {"top": [-1, 0], "action": range(8)}, 54, range(49, FRAMES)
    dataset = pv.ContiguousWindowDataset(table, frame_offsets=offsets, boundary="pad")
    axes = Figure((8, 1.9), dpi=110, layout="constrained").subplots()
    for line, (name, own) in enumerate(offsets.items()):
        axes.scatter(rows, [line] * len(rows), 520, GREY, marker="s")
        for offset, is_pad in zip(own, dataset[anchor][f"{name}_is_pad"], strict=True):
            axes.scatter(
                anchor + offset, line, 520, "white" if is_pad else BLUE, marker="s", ec=BLUE
            )
            text, colour = ("pad", BLUE) if is_pad else (offset, "white")
            axes.text(anchor + offset, line, text, color=colour, ha="center", va="center")
    axes.annotate(
        "anchor", (anchor, -0.4), (anchor, -0.95), ha="center", arrowprops={"arrowstyle": "->"}
    )
    axes.set(xticks=rows, xlabel="frame_index, up to the episode's end", ylim=(1.6, -1.3))
    axes.set_yticks([0, 1], ["camera: [-1, 0]", "action: range(8)"])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    axes.figure.savefig(HERE / "windows.png")


def shuffles(table: object) -> None:
    dataset = pv.ContiguousWindowDataset(table, columns="top")
    figure = Figure((9, 2.6), dpi=110, layout="constrained")
    for axes, shuffle in zip(figure.subplots(1, 2, sharey=True), (True, "local"), strict=True):
        steps = np.zeros(len(dataset))
        for step, batch in enumerate(pv.WindowSampler(dataset, 6, shuffle=shuffle, memory=2 << 20)):
            steps[batch] = step
        image = axes.imshow(steps.reshape(EPISODES, FRAMES), aspect="auto")
        axes.set(title=f"shuffle={shuffle!r}", xlabel="frame_index")
    figure.axes[0].set_ylabel("episode")
    figure.colorbar(image, label="the batch that takes it")
    figure.savefig(HERE / "local-shuffle.png")


with tempfile.TemporaryDirectory() as scratch:
    made = [record_episode(Path(scratch), number) for number in range(EPISODES)]
    episodes = [pv.Episode(each.videos, each.rows, task="circle the ball") for each in made]
    location, names = f"{scratch}/default.db/robot", {"action": ["x", "y", "z"]}
    table = pv.import_videos(episodes, location, names=names, progress=False)
    windows(table)
    shuffles(table)
    preview = "preview", location, "--episode", "1", "-o", HERE / "preview.png"
    subprocess.run([sys.executable, "-m", "paimon_video", *preview], check=True)
