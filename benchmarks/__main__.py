"""Run the benchmarks: `python -m benchmarks [name ...]`."""

import importlib
import multiprocessing
import sys
import tempfile
from importlib import metadata
from pathlib import Path

NAMES = (
    "robot",
    "clips",
    "importing",
    "mixing",
    "scale",
    "lookup",
    "streams",
    "s3",
    "transcode",
    "gpu",
    "chart",
)
ON_REQUEST = ("lerobot",)  # It needs an environment of its own.


def run(name: str) -> None:
    import torch

    torch.set_num_threads(1)  # Every contender gets its parallelism from threads or workers.
    module = importlib.import_module(f"benchmarks.{name}")
    print(f"\n{name}: {module.__doc__}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        module.run(Path(scratch))


def main(names: list[str]) -> None:
    if unknown := set(names) - {*NAMES, *ON_REQUEST}:
        sys.exit(f"Unknown benchmarks {sorted(unknown)}. There are {NAMES + ON_REQUEST}.")
    packages = ("pypaimon", "av", "torch", "torchcodec", "decord", "lerobot", "lancedb")
    found = (each for name in packages for each in metadata.distributions(name=name))
    print(", ".join(f"{each.name} {each.version}" for each in found), flush=True)
    for name in names or NAMES:  # A process each, so that none inherits another's memory.
        process = multiprocessing.Process(target=run, args=(name,))
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"The benchmark {name} ended with status {process.exitcode}.")


if __name__ == "__main__":
    main(sys.argv[1:])
