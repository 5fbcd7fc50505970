"""A contact sheet or a clip of one episode."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from paimon_video import checks
from paimon_video.arrays import Int64s, evenly
from paimon_video.datasets.notebook import to_image
from paimon_video.errors import ArgumentError, OutOfRangeError
from paimon_video.inspection import drawing
from paimon_video.inspection.target import Target
from paimon_video.lerobot.features import BOOKKEEPING
from paimon_video.lerobot.metadata import Companions, is_lerobot_table
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.runtime.progress import with_progress
from paimon_video.storage.errors import storage_errors
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.values import is_numeric
from paimon_video.writing.encoder import Encoding

_SHEET_WIDTH, _LEAST_WIDTH, _TILES = 1400, 480, 12
_HEIGHTS = {".png": 144, ".mp4": 288}
_MOST_PLOTS, _MOST_LINES = 6, 32


def preview(
    target: Target,
    output: Path,
    episode: str | None,
    start: int | None,
    length: int | None,
    plotted: list[str] | None,
    progress: bool,
) -> None:
    """Draw `length` rows from `start` on; by default all of the first episode."""
    if (height := _HEIGHTS.get(output.suffix.lower())) is None:
        raise ArgumentError(f"A preview is a .png or an .mp4 file, not {output.name}.")
    target.require_cameras()
    query = target.query
    numeric = [field.name for field in query.schema if is_numeric(field.type)]
    keys = {*BOOKKEEPING, target.group_key, target.order_key}
    plotted = plotted or [name for name in numeric if name not in keys][:_MOST_PLOTS]
    checks.known_columns(plotted, numeric, "--plot", "the numeric columns")
    if target.group_key in query.columns:  # So that the other episodes' cells are not scanned.
        known = PinnedScan(query, [target.group_key]).distinct()
        target = target.narrowed([_chosen(target, known.to_pylist(), episode)], keep=True)
    tasks = ["task_index"] * (is_lerobot_table(query.table) and "task_index" not in plotted)
    reader = target.open(*plotted, *tasks, size=height)
    key, positions, orders = _rows(target, reader, episode, start, length)
    title = f"{query.name}, {target.group_key} {key}"
    if is_lerobot_table(query.table):
        number = reader.index.take("task_index", positions[:1])[0].as_py()
        title += f": {Companions(query.table).labels('task').get(number, '')}"

    def tile(row: int) -> Image.Image:
        pictures, caption = {}, f"{target.order_key} {orders[row]}"
        for name in target.cameras:
            found = read_rows(reader, [name], positions[row : row + 1], follows=True)
            picture = to_image(found[name][0].numpy(), whites.get(name))
            sizes.setdefault(name, (picture.width * height // picture.height, height))
            label = name.removeprefix("observation.images.")
            pictures[label + " (unreadable)" * bool(found[f"{name}_is_bad"].any())] = ImageOps.pad(
                picture, sizes[name]
            )
        return drawing.tile(pictures, caption)

    sizes: dict[str, tuple[int, int]] = {}
    whites = {
        name: max(
            float(read_rows(reader, [name], at)[name].max())
            for at in evenly(positions, _TILES)[:, None]
        )
        for name in reader.index.selection.depths
    }
    step = tile(0).width + drawing.MARGIN
    is_sheet = output.suffix.lower() == ".png"
    shown = evenly(np.arange(len(positions)), _TILES).tolist()
    across = max(1, min(_SHEET_WIDTH // step, len(shown), 6)) if is_sheet else 1
    values = {name: _values(reader, name, positions) for name in plotted}
    plots = drawing.Plots(values, orders, max(across * step + drawing.MARGIN, _LEAST_WIDTH))

    def frames() -> Iterator[NDArray[Any]]:
        for row in with_progress(range(len(positions)), progress and "Drawing"):
            page = np.asarray(drawing.page(title, [tile(row)], 1, plots.marked([orders[row]])))
            even = [(0, size % 2) for size in page.shape[:2]]  # Players need even sizes.
            yield np.pad(page, [*even, (0, 0)], "edge").transpose(2, 0, 1)

    unfinished = output.with_name(f".{output.name}.{os.getpid()}")
    with storage_errors(f"Cannot write {output}"):
        try:
            if is_sheet:
                marked = plots.marked([orders[row] for row in shown], length=6)
                drawing.page(title, list(map(tile, shown)), across, marked).save(unfinished, "PNG")
            else:
                fps = reader.frame_rate(target.cameras[0], positions)
                Encoding("h264", gop=30, crf=20).encode(frames(), fps, unfinished)
            unfinished.replace(output)
        finally:
            unfinished.unlink(missing_ok=True)


def _chosen(target: Target, known: list[Any], episode: str | None) -> Any:
    for key in known:
        if episode in (None, str(key)):
            return key
    span = f" They run from {known[0]!r} to {known[-1]!r}." if known else ""
    which = "episodes" if episode is None else f"{target.group_key} {episode}"
    raise OutOfRangeError(f"{target.query.name} has no {which}.{span}")


def _rows(
    target: Target,
    reader: RowReader,
    episode: str | None,
    start: int | None,
    length: int | None,
) -> tuple[Any, Int64s, list[int]]:
    sequences = reader.index.sequences
    keys = sequences.keys.to_pylist()
    key = _chosen(target, keys, episode)
    runs = [number for number, own in enumerate(keys) if own == key]
    positions = np.arange(
        sequences.starts[runs[0]], sequences.starts[runs[-1]] + sequences.lengths[runs[-1]]
    )
    orders = sequences.orders(positions)
    chosen = np.flatnonzero(orders >= (orders[0] if start is None else start))[:length]
    if not len(chosen):
        raise OutOfRangeError(f"{target.group_key} {key} ends at {target.order_key} {orders[-1]}.")
    return key, positions[chosen], orders[chosen].tolist()


def _values(reader: RowReader, column: str, positions: Int64s) -> NDArray[np.float64]:
    """Return `[T, N]`, with NaN for what is NULL or missing."""

    def flat(value: Any) -> list[Any]:
        return (
            [leaf for item in value for leaf in flat(item)] if isinstance(value, list) else [value]
        )

    rows = [flat(row)[:_MOST_LINES] for row in reader.index.take(column, positions).to_pylist()]
    width = max(map(len, rows))
    return np.array([row + [None] * (width - len(row)) for row in rows], float)
