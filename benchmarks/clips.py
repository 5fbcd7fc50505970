"""16-frame clips of 640×360 videos that x264 encoded with its defaults, batch 8."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paimon_video as pv
from benchmarks import footage, measure, peers

BATCH, BATCHES, WINDOW = 8, 12, 16
PER_VIDEO = footage.CLIP_FRAMES // WINDOW


def windows_of(indices: list[int]) -> peers.Windows:
    anchors = (divmod(index, PER_VIDEO) for index in indices)
    return [(video, list(range(n * WINDOW, (n + 1) * WINDOW))) for video, n in anchors]


def by_index(make: Callable[[], Callable[[peers.Windows], Any]]) -> Callable[[], measure.ReadBatch]:
    def make_reader() -> measure.ReadBatch:
        read = make()
        return lambda indices: read(windows_of(indices))

    return make_reader


def run(scratch: Path) -> None:
    paths = footage.clip_videos()
    table = footage.table(paths, scratch)
    dataset = pv.ContiguousWindowDataset(table, columns="video", window_size=WINDOW, stride=WINDOW)
    loader = pv.WindowLoader(dataset, BATCH, shuffle=True)

    def uniform() -> Any:
        loader.set_epoch(0)
        return itertools.islice(loader, BATCHES)

    keys = (b["episode_index"] * PER_VIDEO + b["frame_index"] // WINDOW for b in uniform())
    batches, first = [indices.tolist() for indices in keys], next(uniform())["video"]
    readers = {"torchcodec": by_index(lambda: peers.from_files(paths, peers.torchcodec_frames))}
    runs = measure.peer_runs(readers, batches, lambda b, who: measure.assert_equal(first, b, who))
    runs["ours, uniform"] = lambda: measure.consume(uniform(), BATCH * BATCHES)
    rates = measure.rates(runs)
    ours = rates["ours, uniform"]
    measure.report("uniform, against torchcodec", ours / measure.best(rates, "torchcodec"), 1.1)
