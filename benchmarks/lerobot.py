"""Datasets that LeRobot wrote, as uint8 in batches of 32. Needs LeRobot's environment."""

import itertools
import math
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, default_collate

import paimon_video as pv
from benchmarks import footage, measure

os.environ["HF_HUB_OFFLINE"] = "1"

BATCH, FRAMES = 32, 250
WORKERS = 0, measure.CORES, measure.CORES + 1
DECODE_THREADS = 1, 2  # Of each worker of the streaming dataset.
PLUGIN = "paimon_video.integrations.lerobot"
PEERS = "LeRobot", "Lance", "PaimonLeRobotDataset", "Streaming"


def recorded(name: str, cameras: list[str], size: tuple[int, int], episodes: int) -> Path:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    root = footage.CACHE / name
    if root.exists():
        return root
    root.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(dir=root.parent)) / name
    vector = {"dtype": "float32", "shape": (14,), "names": None}
    video = {"dtype": "video", "shape": (*size[::-1], 3), "names": ["height", "width", "channels"]}
    features = {"action": vector, "observation.state": vector, **dict.fromkeys(cameras, video)}
    dataset = LeRobotDataset.create(
        "bench/mark", 30, features, scratch, streaming_encoding=True, encoder_queue_maxsize=FRAMES
    )
    clips = [footage.pictures(clip, *size) for clip in footage.CAMERAS.values()]
    random = np.random.default_rng(0)
    for episode in range(episodes):
        for step in range(FRAMES):
            frame = {key: random.random(14, np.float32) for key in ("action", "observation.state")}
            for camera, clip in zip(cameras, clips, strict=False):
                frame[camera] = clip[(37 * episode + step) % len(clip)].to_ndarray(format="rgb24")
            dataset.add_frame(frame | {"task": "watch"})
        dataset.save_episode()
    dataset.finalize()
    return scratch.rename(root)


def at_its_best(name: str, dataset: Any, batches: list[list[int]], first: Any) -> dict[str, Any]:
    """Return the run of LeRobot's kind of DataLoader with the worker count that is fastest."""
    runs = {}
    for workers in WORKERS:
        loader = DataLoader(
            dataset, batch_sampler=batches, num_workers=workers, **in_workers(workers)
        )
        found = next(iter(loader))
        for column in (column for column in first if first[column].ndim > 1):
            measure.assert_equal(first[column].squeeze(1), found[column], name)
        runs[f"{name}, {workers} workers"] = lambda it=loader: measure.consume(
            it, BATCH * len(batches)
        )
    return fastest_of(runs)


def fastest_of(runs: dict[str, measure.Run]) -> dict[str, measure.Run]:
    rates = measure.rates(runs, rounds=1)
    fastest = max(rates, key=rates.__getitem__)
    return {fastest: runs[fastest]}


def streaming_at_its_best(root: Path, ours: Any, count: int, same: dict[str, Any]) -> Any:
    """It chooses its own order. It is left running, so no round pays for filling its pool."""
    from lerobot.datasets.streaming_dataset import StreamingLeRobotDataset

    runs = {}
    for workers, threads in itertools.product(WORKERS, DECODE_THREADS):
        dataset = StreamingLeRobotDataset(
            "bench/mark", root, repeat=True, decode_threads=threads, **same
        )
        batches = iter(DataLoader(dataset, BATCH, num_workers=workers, **in_workers(workers)))
        found = next(batches)
        truth = default_collate(ours.__getitems__(found["index"].tolist()))
        for column in same["delta_timestamps"]:
            measure.assert_equal(truth[column], found[column], "Streaming")

        def run(batches: Any = batches, ready: int = 2 * workers) -> int:
            # Its workers had `ready` batches from between the rounds, so `count` are made in this.
            return measure.consume(itertools.islice(batches, count + ready), BATCH * count)

        runs[f"Streaming, {workers} workers of {threads} threads"] = run
    return fastest_of(runs)


def in_workers(workers: int) -> dict[str, Any]:
    return {"persistent_workers": True, "multiprocessing_context": "forkserver"} if workers else {}


def compare(root: Path, scratch: Path, actions: int, count: int, targets: dict[str, float]) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from lerobot_lancedb.convert import convert
    from pypaimon.multimodal.lerobot import PaimonLeRobotDataset

    location, lance = scratch / "default.db" / root.name, scratch / f"{root.name}-lance"
    table = pv.import_lerobot(root, location, progress=False)
    convert(lance, root=root)
    meta = LeRobotDataset("bench/mark", root).meta
    seconds = {camera: [-1 / 30, 0] for camera in meta.video_keys}
    seconds["action"] = [step / 30 for step in range(actions)]
    decoded = meta.total_frames * sum(math.prod(meta.shapes[key]) for key in meta.video_keys)
    cache = pv.FrameCache(scratch / f"{root.name}-cache", 2 * decoded)

    def ours(cache: pv.FrameCache | None = None, **arguments: Any) -> pv.WindowLoader:
        dataset = pv.ContiguousWindowDataset(
            table,
            delta_timestamps=seconds,
            boundary="pad",
            task=True,
            cache=cache,
            output="tensors",
        )
        return pv.WindowLoader(dataset, BATCH, **arguments)

    loader, cached = ours(shuffle=True), ours(cache, shuffle=True)
    measure.consume(cached, 0)

    def uniform() -> Any:
        loader.set_epoch(0)
        return itertools.islice(loader, count)

    batches = [batch["index"][:, 0].tolist() for batch in uniform()]
    first = {name: value for name, value in next(uniform()).items() if name in seconds}
    same = {"delta_timestamps": seconds, "return_uint8": True}
    settings = {"frame_cache": str(cache.directory), "frame_cache_bytes": str(cache.max_bytes)}
    plugged = "bench/mark", location.as_uri()
    datasets = {
        "LeRobot": LeRobotDataset("bench/mark", root, **same),
        "Lance": LeRobotDataset("bench/mark", lance, **same),
        "PaimonLeRobotDataset": PaimonLeRobotDataset(table, **same),
        "plug-in": LeRobotDataset(*plugged, **same),
        "cached plug-in": LeRobotDataset(*plugged, storage_options=settings, **same),
    }
    print(f"  {root.name}: finding each DataLoader's best worker count")
    runs = streaming_at_its_best(root, loader.dataset, count, same)
    for name, dataset in datasets.items():
        runs |= at_its_best(name, dataset, batches, first)
    runs["ours, uniform"] = lambda: measure.consume(uniform(), BATCH * count)
    local = ours(shuffle="local", memory=max(decoded // 10, 1 << 26))
    runs["ours, local shuffle"] = measure.whole_epoch(local)
    runs["ours, warm cache"] = measure.whole_epoch(cached)
    print(f"  {root.name}: all at their best")
    rates = measure.rates(runs, rounds=3)
    for name, target in targets.items():
        measure.report(name, measure.best(rates, name) / measure.best(rates, *PEERS), target)


def compare_imports(root: Path, scratch: Path, rows: int) -> None:
    from pypaimon import multimodal

    def theirs() -> int:
        connection = multimodal.connect(options={"warehouse": tempfile.mkdtemp(dir=scratch)})
        connection.load_from_lerobot("robot", root.as_uri())
        return rows

    def ours() -> int:
        location = Path(tempfile.mkdtemp(dir=scratch)) / "default.db/robot"
        pv.import_lerobot(root, location, progress=False)
        return rows

    rates = measure.rates({"pypaimon's import, rows": theirs, "our import, rows": ours}, rounds=3)
    measure.report("import", rates["our import, rows"] / rates["pypaimon's import, rows"], 3)


def run(scratch: Path) -> None:
    __import__(PLUGIN)
    multiprocessing.set_forkserver_preload([PLUGIN, "lerobot.datasets.lerobot_dataset"])
    cameras = [f"observation.images.{name}" for name in footage.CAMERAS]
    large = recorded("lerobot_640x480", cameras, (640, 480), 12)
    small = recorded("lerobot_96x96", cameras[:1], (96, 96), 40)
    targets = {"ours, uniform": 1.3, "ours, local": 3.2, "ours, warm": 20, "plug-in": 1}
    compare(large, scratch, 50, 12, targets)
    compare(small, scratch, 16, 120, {"ours, uniform": 2.3, "plug-in": 1})
    compare_imports(large, scratch, 12 * FRAMES)
