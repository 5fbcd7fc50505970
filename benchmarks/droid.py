"""As `huge`, at DROID's own size."""

from pathlib import Path

from benchmarks import huge


def run(scratch: Path) -> None:
    huge.one_size(scratch, 276, is_largest=True)
