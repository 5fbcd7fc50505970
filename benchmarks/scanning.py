"""Every row of the robot data with both cameras decoded: as Arrow batches, and from a loader."""

from pathlib import Path

import paimon_video as pv
from benchmarks import footage, measure


def run(scratch: Path) -> None:
    table = footage.table(footage.robot_episodes(), scratch)

    def loader() -> int:
        dataset = pv.ContiguousWindowDataset(table)
        return measure.consume(pv.WindowLoader(dataset, 16), len(dataset))

    def scan() -> int:
        return sum(map(len, pv.scan_frames(table)))

    rates = measure.rates({"an unshuffled loader": loader, "scan_frames": scan}, rounds=3)
    measure.report("scan_frames", rates["scan_frames"] / rates["an unshuffled loader"], 0.9)
