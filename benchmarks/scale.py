"""Ten times the rows and the videos: time to open, samples/s, memory and open files."""

import gc
import itertools
import os
import time
import tracemalloc
from pathlib import Path

import pyarrow as pa

import paimon_video as pv
from benchmarks import footage
from benchmarks.measure import in_a_fresh_process, resident

FRAMES, SIZE, BATCH, BATCHES, EPOCHS = 500, (64, 64), 32, 200, 20
ENCODING = "libx264", {"g": "10"}


def location(videos: int, scratch: Path) -> Path:
    path = footage.CACHE / f"scale-{videos}" / "default.db" / "bench"
    if not (path / "snapshot").exists():
        clip = footage.video("tiny", 0, SIZE, FRAMES, ENCODING)
        pv.import_videos(footage.copies([clip], videos, scratch), path, progress=False)
    return path


def figures(path: Path, rows: int) -> int:
    """Print one table's figures, and return the memory in use in the middle of an epoch."""
    build = pv.ContiguousWindowDataset  # Imports it, which is not a part of opening.
    began = time.perf_counter()
    dataset = build(path, columns="video", window_size=2, boundary="pad")
    seconds = time.perf_counter() - began
    batches = iter(pv.WindowLoader(dataset, BATCH, shuffle=True))
    for _ in range(2):  # The first round opens the videos.
        began = time.perf_counter()
        samples = sum(len(batch["video"]) for batch in itertools.islice(batches, BATCHES))
        rate = samples / (time.perf_counter() - began)
    memory = resident()
    batches.close()
    print(
        f"  {rows:>9,} rows: opens in {seconds:.2f} s, {rate:.0f} samples/s, {memory / 1e6:.0f} MB"
    )

    sparse = pv.ContiguousWindowDataset(path, columns="video", window_size=2, stride=rows // 4000)
    loader, after = pv.WindowLoader(sparse, BATCH, shuffle=True), []
    for _ in range(EPOCHS):
        sum(1 for _ in loader)
        after.append(f"{resident() / 1e6:.0f} MB and {len(os.listdir('/proc/self/fd'))} files")
    print(f"    4,000 samples an epoch: {after[1]} after epoch 2, {after[-1]} after {EPOCHS}")
    return memory


def allocated(path: Path) -> int:
    """Return the bytes that Python, NumPy and Arrow hold once every video has been opened.

    In threads, so that the packet tables are in this process.
    """
    build, loader = pv.ContiguousWindowDataset, pv.WindowLoader
    tracemalloc.start()
    batches = iter(
        loader(build(path, columns="video", window_size=2), BATCH, shuffle=True, processes=False)
    )
    sum(1 for _ in itertools.islice(batches, 2 * BATCHES))
    gc.collect()
    return tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes()


def run(scratch: Path) -> None:
    paths = {videos * FRAMES: location(videos, scratch) for videos in (200, 2000)}
    memory = {
        "resident": [in_a_fresh_process(figures, path, rows) for rows, path in paths.items()],
        "allocated": [in_a_fresh_process(allocated, path) for path in paths.values()],
    }
    for kind, (low, high) in memory.items():
        slope = (high - low) / (max(paths) - min(paths))
        print(f"  => {slope:.1f} bytes {kind} for each further row (target 40 at most)")
