"""The clips of `clips`, decoded by NVDEC, beside DALI's reader. Needs a GPU, and DALI."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import paimon_video as pv
from benchmarks import footage, measure
from benchmarks.clips import BATCH, WINDOW


def dali_batches(paths: list[Path], shuffle: bool) -> Any:
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    @pipeline_def(batch_size=BATCH, num_threads=measure.CORES, device_id=0)
    def pipeline() -> Any:
        return fn.readers.video(
            device="gpu",
            filenames=list(map(str, paths)),
            sequence_length=WINDOW,
            step=WINDOW,
            random_shuffle=shuffle,
            initial_fill=16 * BATCH,
            name="reader",
        )

    return DALIGenericIterator(pipeline(), ["video"], reader_name="reader", auto_reset=True)


def run(scratch: Path) -> None:
    if not torch.cuda.is_available():
        print("  Skipped: there is no GPU.")
        return
    paths = footage.clip_videos()
    dataset = pv.ContiguousWindowDataset(
        footage.table(paths, scratch),
        columns="video",
        window_size=WINDOW,
        stride=WINDOW,
        decode=pv.Decode(device="cuda"),
        augment=pv.Augment(layout="THWC"),
    )
    loaders: dict[str, Any] = {
        f"ours, shuffle={shuffle!r}": pv.WindowLoader(dataset, BATCH, shuffle=shuffle)
        for shuffle in (True, "local")
    }
    try:
        theirs = next(dali_batches(paths, shuffle=False))[0]["video"]
    except ImportError:
        print("  DALI is not installed, so ours runs alone.")
    else:
        ours = next(iter(pv.WindowLoader(dataset, BATCH)))["video"]
        difference = (ours.float() - theirs).abs().mean().item()
        if difference > 4:  # The two convert colours differently, so they cannot be equal.
            raise SystemExit(f"DALI's frames differ from ours by {difference:.1f} on average.")
        loaders["DALI"] = dali_batches(paths, shuffle=True)

    def epoch(loader: Iterator[Any]) -> int:
        measure.consume(loader, 0)
        torch.cuda.synchronize()
        return len(dataset)

    measure.rates({name: lambda loader=loader: epoch(loader) for name, loader in loaders.items()})
