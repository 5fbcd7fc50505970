"""Draws docs/pictures/performance.png from the latest runs of `robot` and `clips`."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.footage import CACHE

TITLES = {"robot": "Robot data: two AV1 cameras", "clips": "16-frame H.264 clips"}


def run(scratch: Path) -> None:
    figure = Figure((10, 2.8), dpi=110, layout="constrained")
    for axes, (name, title) in zip(figure.subplots(1, 2), TITLES.items(), strict=True):
        bars: dict[str, float] = {}
        for run_name, rate in json.loads((CACHE / f"{name}.json").read_text()).items():
            label = run_name.removesuffix(", threads").removesuffix(", workers")
            if label.startswith("pypaimon"):  # Only its faster decoder is shown.
                label = "pypaimon"
            bars[label] = max(rate, bars.get(label, 0))
        colours = ["#1f6fb2" if label.startswith("ours") else "#a0a6ad" for label in bars]
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.0f")
        axes.set(title=title, xlabel="samples/s", xlim=(0, 1.15 * max(bars.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs/pictures/performance.png")
