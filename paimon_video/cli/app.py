"""The commands. Each imports what it needs when it runs, so that help appears at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from paimon_video.errors import PaimonVideoError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _about() -> None:
    """Train on video stored in Apache Paimon tables."""


@app.command()
def demo(
    videos: Annotated[
        list[Path] | None, typer.Argument(help="Video files to use instead of made-up ones.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the picture of one batch.")
    ] = Path("paimon-video-demo"),
) -> None:
    """Make a small table, train a tiny model on its windows, and draw one batch."""
    from paimon_video.cli.demo import run

    run(videos or [], output)


def main() -> None:
    try:
        app(prog_name="paimon-video")
    except (PaimonVideoError, OSError) as error:
        sys.exit(f"error: {error}")
