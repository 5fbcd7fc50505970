"""Two 640×480 AV1 cameras with GOP 2: 2 frames of each and 50 actions a sample, batch 32."""

import itertools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import torch
from av.video.reformatter import VideoReformatter

import paimon_video as pv
from benchmarks import footage, measure, peers

BATCH, BATCHES = 32, 12
FRAMES = footage.ROBOT_EPISODES * footage.ROBOT_FRAMES * len(footage.CAMERAS)
DECODED_BYTES = FRAMES * 3 * 480 * 640
OFFSETS = {"top": [-1, 0], "wrist": [-1, 0], "action": list(range(50))}


def dataset(table: Any, **arguments: Any) -> pv.ContiguousWindowDataset:
    return pv.ContiguousWindowDataset(
        table, columns=list(OFFSETS), frame_offsets=OFFSETS, boundary="pad", **arguments
    )


def indices_of(batch: dict[str, Any]) -> list[int]:
    return (batch["episode_index"] * footage.ROBOT_FRAMES + batch["frame_index"]).tolist()


def windows_of(indices: list[int]) -> peers.Windows:
    anchors = (divmod(index, footage.ROBOT_FRAMES) for index in indices)
    return [(episode, [max(frame - 1, 0), frame]) for episode, frame in anchors]


def pypaimon_reader(table: Any, opener: Callable[[Any], peers.Frames]) -> Callable[[], Any]:
    cells = {camera: peers.descriptors(table, camera) for camera in footage.CAMERAS}
    actions = table.scan().to_contiguous_window_dataset(
        columns=["action"], frame_offsets={"action": OFFSETS["action"]}, boundary="pad"
    )

    def make() -> measure.ReadBatch:
        cameras = {name: peers.from_collator(table, name, cells[name], opener) for name in cells}
        return lambda indices: {
            "action": torch.tensor([sample["action"] for sample in actions.__getitems__(indices)]),
            **{name: read(windows_of(indices)) for name, read in cameras.items()},
        }

    return make


def bare_loop(episodes: list[pv.Episode]) -> Callable[[], measure.ReadBatch]:
    """Decode and convert from packets in memory. No table, no read and no batch."""
    packets = {}
    for (number, episode), camera in itertools.product(enumerate(episodes), footage.CAMERAS):
        with av.open(str(episode.videos[camera])) as container:
            packets[number, camera] = [p for p in container.demux(video=0) if p.size]

    def make() -> measure.ReadBatch:
        context, reformatter = av.CodecContext.create("libdav1d", "r"), VideoReformatter()
        context.thread_count = 1

        def read(indices: list[int]) -> None:
            for (episode, frames), camera in itertools.product(
                windows_of(indices), footage.CAMERAS
            ):
                for number in range(frames[0] // 2 * 2, frames[1] + 1):
                    (frame,) = context.decode(packets[episode, camera][number])
                    if number in frames:
                        reformatter.reformat(frame, format="gbrp", threads=1)

        return read

    return make


def first_epoch(loader: pv.WindowLoader, cache: Path) -> int:
    shutil.rmtree(cache)
    return measure.consume(loader, len(loader.dataset))


def run(scratch: Path) -> None:
    episodes = footage.robot_episodes()
    table = footage.table(episodes, scratch)
    loader = pv.WindowLoader(dataset(table), BATCH, shuffle=True)

    def uniform() -> Any:
        loader.set_epoch(0)
        return itertools.islice(loader, BATCHES)

    batches, first = list(map(indices_of, uniform())), next(uniform())

    def check(batch: dict[str, torch.Tensor], who: str, ours: dict[str, Any] = first) -> None:
        for column in OFFSETS:
            measure.assert_equal(ours[column], batch[column], who)

    readers = {
        "pypaimon with PyAV": pypaimon_reader(table, peers.pyav_frames),
        "pypaimon with torchcodec": pypaimon_reader(table, peers.torchcodec_frames),
    }
    runs = measure.peer_runs(readers, batches, check)
    bare = measure.in_threads(bare_loop(episodes), batches)
    runs["bare loop"] = lambda: measure.consume(bare(), BATCH * BATCHES)
    runs["ours, uniform"] = lambda: measure.consume(uniform(), BATCH * BATCHES)
    local = pv.WindowLoader(dataset(table), BATCH, shuffle="local", memory=DECODED_BYTES // 10)
    cache = pv.FrameCache(scratch / "cache", 2 * DECODED_BYTES)
    cached = pv.WindowLoader(dataset(table, cache=cache), BATCH, shuffle=True)
    measure.consume(cached, 0)
    cached.set_epoch(0)
    check(next(iter(cached)), "The cache")
    empty = pv.FrameCache(scratch / "cold", 2 * DECODED_BYTES)
    cold = pv.WindowLoader(dataset(table, cache=empty), BATCH, shuffle=True)
    mixed = next(iter(local))
    check(readers["pypaimon with PyAV"]()(indices_of(mixed)), "Local shuffle", mixed)
    local.stats(reset=True)
    runs["ours, local shuffle"] = measure.whole_epoch(local)
    runs["ours, warm cache"] = measure.whole_epoch(cached)
    runs["ours, first epoch with a cache"] = lambda: first_epoch(cold, scratch / "cold")
    rates = measure.rates(runs)
    measure.save("robot", rates)
    ours = rates["ours, uniform"]
    measure.report("uniform, against pypaimon", ours / measure.best(rates, "pypaimon"), 3)
    measure.report("uniform, against the bare loop", ours / rates["bare loop"], 0.85)
    measure.report("local shuffle, against uniform", rates["ours, local shuffle"] / ours, 2.3)
    measure.report("warm cache, against uniform", rates["ours, warm cache"] / ours, 12)
    filling = rates["ours, first epoch with a cache"] / rates["ours, local shuffle"]
    measure.report("the first epoch with a cache, against local shuffle", filling, 0.75)
    stored = sum(path.stat().st_size for path in (scratch / "cache").rglob("*.frames"))
    print(f"  => the cache takes {3 * stored / DECODED_BYTES:.3f} bytes a pixel (target 1.5)")
    measure.report_waste(local, FRAMES)
    del runs["ours, first epoch with a cache"]
    measure.beside_a_training_step(runs, rates)
