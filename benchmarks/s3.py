"""The robot data in a bucket, with 20 ms added to each request. Needs SeaweedFS's weed command."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import paimon_video as pv
from benchmarks import footage, measure, peers, robot
from tests.support import s3
from tests.support.tables import packet_ranges

LOCATION = "s3://lake/default.db/robot"
SAMPLES = robot.BATCH * robot.BATCHES
PEER_THREADS = 12  # One for each batch of a round, so that its requests overlap all they can.


def epoch(loader: pv.WindowLoader) -> Iterator[Any]:
    loader.set_epoch(0)
    return itertools.islice(loader, robot.BATCHES)


def bytes_needed(episodes: list[pv.Episode], batches: list[list[int]]) -> int:
    sizes = [
        [[size for _, size, _ in packet_ranges(v)] for v in e.videos.values()] for e in episodes
    ]
    return sum(
        camera[packet]
        for indices in batches
        for episode, packet in {
            (episode, packet)
            for episode, frames in robot.windows_of(indices)
            for packet in range(frames[0] // 2 * 2, frames[1] + 1)
        }
        for camera in sizes[episode]
    )


def report_traffic(name: str, proxy: s3.Proxy, work: Callable[[], Any], samples: int) -> float:
    proxy.requests.value = proxy.bytes.value = 0
    work()
    requests, size = proxy.requests.value / samples, proxy.bytes.value / samples
    print(f"  {name}: {requests:.1f} requests and {size / 1000:.0f} kB a sample")
    return size


def run(scratch: Path) -> None:
    if not s3.is_installed():
        print("  Skipped.")
        return
    episodes = footage.robot_episodes()
    on_disk = robot.dataset(footage.table(episodes, scratch))
    (scratch / "s3").mkdir()
    with s3.server(scratch / "s3") as port, s3.Proxy(port) as proxy:
        pv.import_videos(episodes, LOCATION, options=s3.options(port), progress=False)
        proxy.delay.value = 0.02
        local = pv.WindowLoader(on_disk, robot.BATCH, shuffle=True)
        batches, wanted = list(map(robot.indices_of, epoch(local))), next(epoch(local))

        began = time.perf_counter()
        in_bucket = robot.dataset(pv.open_table(LOCATION, options=s3.options(proxy.port)))
        remote = pv.WindowLoader(in_bucket, robot.BATCH, shuffle=True)
        ours = next(epoch(remote))
        print(f"  ours: first batch after {time.perf_counter() - began:.1f} s")
        began = time.perf_counter()
        table = pv.open_table(LOCATION, options=s3.options(proxy.port))
        make = robot.pypaimon_reader(table, peers.torchcodec_frames)
        theirs = make()(batches[0])
        print(f"  pypaimon: first batch after {time.perf_counter() - began:.1f} s")
        for column, (who, batch) in itertools.product(
            robot.OFFSETS, [("S3", ours), ("pypaimon", theirs)]
        ):
            measure.assert_equal(wanted[column], batch[column], who)

        readers, threads = [make() for _ in range(PEER_THREADS)], ThreadPoolExecutor(PEER_THREADS)
        mixed = {"shuffle": "local", "memory": robot.DECODED_BYTES // 10}
        runs = {
            "pypaimon, bucket": lambda: measure.consume(
                threads.map(lambda read, indices: read(indices), readers, batches), SAMPLES
            ),
            "ours, disk": measure.whole_epoch(local),
            "ours, bucket": measure.whole_epoch(remote),
            "local shuffle, disk": measure.whole_epoch(
                pv.WindowLoader(on_disk, robot.BATCH, **mixed)
            ),
            "local shuffle, bucket": measure.whole_epoch(
                pv.WindowLoader(in_bucket, robot.BATCH, **mixed)
            ),
        }
        rates = measure.rates(runs, rounds=3)
        for name in ("ours", "local shuffle"):
            ratio = rates[f"{name}, bucket"] / rates[f"{name}, disk"]
            measure.report(f"{name}, bucket against disk", ratio, 0.7)
        report_traffic("pypaimon", proxy, runs["pypaimon, bucket"], SAMPLES)
        report_traffic("local shuffle", proxy, runs["local shuffle, bucket"], len(in_bucket))
        remote.set_epoch(0)
        order: list[list[int]] = []
        size = report_traffic(
            "ours", proxy, lambda: order.extend(map(robot.indices_of, remote)), len(in_bucket)
        )
        excess = size * len(in_bucket) / bytes_needed(episodes, order)
        print(f"  => {excess:.2f}× the bytes of the packets needed (target 1.3 at most)")
