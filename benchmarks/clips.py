"""16-frame clips of 640×360 videos that x264 encoded with its defaults, batch 8."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import paimon_video as pv
from benchmarks import footage, measure, peers

BATCH, BATCHES, WINDOW = 8, 12, 16
FRAMES = footage.CLIP_VIDEOS * footage.CLIP_FRAMES
PER_VIDEO = footage.CLIP_FRAMES // WINDOW


def indices_of(batch: dict[str, Any]) -> list[int]:
    return (batch["episode_index"] * PER_VIDEO + batch["frame_index"] // WINDOW).tolist()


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

    batches, first = list(map(indices_of, uniform())), next(uniform())["video"]
    cells = peers.descriptors(table, "video")
    readers = {
        "torchcodec": by_index(lambda: peers.from_files(paths, peers.torchcodec_frames)),
        "decord": by_index(lambda: peers.from_files(paths, peers.decord_frames)),
        "pypaimon": by_index(
            lambda: peers.from_collator(table, "video", cells, peers.torchcodec_frames)
        ),
    }
    runs = measure.peer_runs(readers, batches, lambda b, who: measure.assert_equal(first, b, who))
    local = pv.WindowLoader(dataset, BATCH, shuffle="local", memory=FRAMES * 3 * 360 * 640 // 10)
    mixed = next(iter(local))
    measure.assert_equal(mixed["video"], readers["torchcodec"]()(indices_of(mixed)), "torchcodec")
    local.stats(reset=True)
    # Each round is of a new epoch, since our cached decoders could gain from a repeat.
    runs["ours, uniform"] = lambda: measure.consume(
        itertools.islice(loader, BATCHES), BATCH * BATCHES
    )
    runs["ours, local shuffle"] = measure.whole_epoch(local)
    rates = measure.rates(runs)
    measure.save("clips", rates)
    torchcodec, best = measure.best(rates, "torchcodec"), measure.best(rates, *readers)
    measure.report("uniform, against torchcodec", rates["ours, uniform"] / torchcodec, 1.1)
    measure.report("local shuffle, against the best peer", rates["ours, local shuffle"] / best, 4)
    measure.report_waste(local, FRAMES)
    measure.beside_a_training_step(runs, rates)
