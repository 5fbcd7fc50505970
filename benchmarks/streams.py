"""128 streams of 640×360 H.264 in lockstep, in frames a second."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torchcodec.decoders import VideoDecoder

import paimon_video as pv
from benchmarks import footage, measure

STREAMS, STEPS = 128, 60
STEP_BYTES = STREAMS * 3 * 360 * 640
STEPS_IN_FLIGHT = 4  # The loop's, and three ahead.


def torchcodec_steps(paths: list[Path], threads: int) -> Iterator[torch.Tensor]:
    """A list of decoders, shared out among threads, writing into one reused buffer."""
    buffer = torch.empty(STREAMS, 360, 640, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    with ThreadPoolExecutor(threads) as executor:
        opening = executor.map(lambda path: VideoDecoder(path, seek_mode="approximate"), paths)
        decoders = list(opening)

        def advance(thread: int, step: int) -> None:
            for stream in range(thread, STREAMS, threads):
                buffer[stream] = decoders[stream][step]

        for step in range(STEPS):
            list(executor.map(advance, range(threads), [step] * threads))
            yield buffer


def memory_per_stream(location: str) -> dict[int, float]:
    reader = pv.FrameReader(location, columns="video")
    before, found = measure.resident(), {}
    for step, _ in enumerate(reader.stream(), 1):
        if step in (STEPS, footage.CLIP_FRAMES - STEPS):
            found[step] = (measure.resident() - before - STEPS_IN_FLIGHT * STEP_BYTES) / STREAMS
    return found


def run(scratch: Path) -> None:
    paths = footage.copies(footage.clip_videos(), STREAMS, scratch)
    table = footage.table(paths, scratch)
    reader, frames = pv.FrameReader(table, columns="video"), STREAMS * STEPS
    for ours, theirs in zip(
        reader.stream(stop=STEPS), torchcodec_steps(paths, measure.CORES), strict=True
    ):
        measure.assert_equal(ours["video"], theirs, "torchcodec")
    rates = measure.rates(
        {
            "torchcodec, one loop": lambda: measure.consume(torchcodec_steps(paths, 1), frames),
            "torchcodec, threads": lambda: measure.consume(
                torchcodec_steps(paths, measure.CORES), frames
            ),
            "ours": lambda: measure.consume(reader.stream(stop=STEPS), frames),
        },
        rounds=3,
    )
    measure.report("against torchcodec", rates["ours"] / measure.best(rates, "torchcodec"), 1.5)
    for step, size in measure.in_a_fresh_process(
        memory_per_stream, table.raw_table.table_path
    ).items():
        print(f"  => {size / 1e6:.1f} MB a stream at step {step} (target 6 at most)")
