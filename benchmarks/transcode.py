"""The robot data at 224×224 in uniform order: a transcoded copy, and the source resized."""

import itertools
import time
from pathlib import Path

import paimon_video as pv
from benchmarks import footage, measure, robot

SIZE = 224, 224


def run(scratch: Path) -> None:
    table, began = footage.table(footage.robot_episodes(), scratch), time.perf_counter()
    copy, psnr = pv.transcode(table, scratch / "default.db/copy", size=SIZE, progress=False)
    print(f"  {robot.FRAMES / (time.perf_counter() - began):.0f} frames/s transcoded, PSNR {psnr}")
    resized, copied = (
        pv.WindowLoader(robot.dataset(each, decode=pv.Decode(size=SIZE)), robot.BATCH, shuffle=True)
        for each in (table, copy)
    )
    rates = measure.rates(
        {
            "the source, resized": lambda: measure.consume(
                itertools.islice(resized, 30), 30 * robot.BATCH
            ),
            "the copy": measure.whole_epoch(copied),
        }
    )
    measure.report("the copy", rates["the copy"] / rates["the source, resized"], 5)
