"""Statistics for normalization."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paimon_video import checks
from paimon_video.errors import ArgumentError, DataError
from paimon_video.frame_reader import read_rows
from paimon_video.options import Decode
from paimon_video.reader.columns import DecodedColumns
from paimon_video.table.cells import Int64s
from paimon_video.table.location import Options
from paimon_video.table.query import Query, Source
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY, DecodeArgument, select
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.values import is_numeric, to_numpy

QUANTILES = 0.01, 0.1, 0.5, 0.9, 0.99

Stats = dict[str, NDArray[Any]]


def compute_stats(
    source: Source,
    columns: str | Iterable[str] | None = None,
    *,
    quantiles: Iterable[float] = QUANTILES,
    image_sample: int = 256,
    decode: DecodeArgument = None,
    expand: str | None = None,
    group_key: str = GROUP_KEY,
    order_key: str = ORDER_KEY,
    options: Options = None,
) -> dict[str, Stats]:
    """Return `min`, `max`, `mean`, `std`, `count` and `q01` to `q99` of each column.

    Numeric columns are described exactly, over the rows of the query that are not NULL.

    Args:
        columns: by default the numeric ones, for which nothing is decoded.
        image_sample: a camera that `columns` names is described by every pixel of this many
            evenly spaced rows, as `[C, 1, 1]`. 8-bit values are on a scale of 0 to 1.
    """
    query = Query.of(source, options)
    levels = [checks.finite(q, "quantiles") for q in checks.items(quantiles, "quantiles")]
    if not all(0 <= level <= 1 for level in levels):
        raise ArgumentError(f"quantiles run from 0 to 1, not {levels}.")
    image_sample = checks.integer(image_sample, "image_sample")
    if columns is None:
        selected = query.projection or query.columns
        columns = [name for name in selected if is_numeric(query.schema.field(name).type)]
    names = checks.column_list(columns, query.columns, "columns", f"the table {query.name}")
    numeric = [name for name in names if is_numeric(query.schema.field(name).type)]
    rows = PinnedScan(query, numeric).to_table() if numeric else {}
    stats = {name: describe(_numbers(query, name, rows[name]), levels) for name in numeric}
    if cameras := [name for name in names if name not in numeric]:
        selection = select(
            query, cameras, group_key, order_key, decode or Decode(), expand, keys=True
        )
        for name in (name for name in cameras if name not in selection.decodes):
            raise DataError(
                f"The column {name!r} of {query.name} has no mean. If it holds frames, name it "
                "in decode=."
            )
        decoded = DecodedColumns(selection, "split")
        sample = evenly(np.arange(decoded.index.sequences.row_count), image_sample)
        stats |= {name: count_pixels(decoded, name, sample).describe(levels) for name in cameras}
    return stats


def _numbers(query: Query, column: str, values: pa.ChunkedArray) -> NDArray[Any]:
    if not len(values):
        raise DataError(f"No row of {query.name} is selected, so there are no statistics.")
    if (numbers := to_numpy(values.drop_null().combine_chunks())) is None:
        raise DataError(
            f"The arrays in the column {column!r} of {query.name} hold NULLs or differ in length. "
            "Leave it out of columns=, or filter those rows out."
        )
    return numbers


def evenly(positions: Int64s, count: int) -> Int64s:
    picks = np.linspace(0, len(positions) - 1, min(count, len(positions)))
    return positions[picks.round().astype(np.int64)]


def _names(quantiles: Sequence[float]) -> list[str]:
    return ["min", "max", "mean", "std", *(f"q{100 * level:02g}" for level in quantiles)]


def describe(values: NDArray[Any], quantiles: Sequence[float] = QUANTILES) -> Stats:
    """Describe `[N, ...]` values along their first axis. A scalar's figures have shape `[1]`."""
    if not len(values):
        return {**dict.fromkeys(_names(quantiles), np.full(1, np.nan)), "count": np.array([0])}
    flat = values.reshape(len(values), -1)
    step = max(1, (1 << 24) // len(values))  # Bounds the copies in float64.
    parts = []
    for start in range(0, flat.shape[1], step):
        part = np.ascontiguousarray(flat[:, start : start + step].T, np.float64)
        moments = part.min(1), part.max(1), part.mean(1), part.std(1)
        parts.append([*moments, *np.quantile(part, quantiles, axis=1)])
    figures = np.concatenate(parts, axis=1).reshape(-1, *(values.shape[1:] or (1,)))
    return {**dict(zip(_names(quantiles), figures, strict=True)), "count": np.array([len(values)])}


class PixelCounts:
    """How often each value occurs in each channel, which is all that statistics need."""

    def __init__(self) -> None:
        self._channels: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}
        self._frames = 0

    def add_picture(self, picture: NDArray[Any]) -> None:
        for channel, plane in enumerate(picture):
            if plane.dtype == np.uint8:
                counts = np.bincount(plane.ravel())
                self._add(channel, np.flatnonzero(counts) / 255, counts[counts > 0])
            else:
                self._add(channel, *np.unique(plane, return_counts=True))
        self._frames += 1

    def add(self, other: "PixelCounts") -> None:
        for channel, (values, counts) in other._channels.items():
            self._add(channel, values, counts)
        self._frames += other._frames

    def _add(self, channel: int, values: NDArray[Any], counts: NDArray[Any]) -> None:
        old_values, old_counts = self._channels.get(channel, (np.zeros(0), np.zeros(0)))
        merged, places = np.unique(np.r_[old_values, values], return_inverse=True)
        self._channels[channel] = merged, np.bincount(places, np.r_[old_counts, counts])

    def describe(self, quantiles: Sequence[float] = QUANTILES) -> Stats:
        rows = []
        for values, counts in self._channels.values():
            mean = np.average(values, weights=counts)
            std = np.sqrt(np.average((values - mean) ** 2, weights=counts))
            ends = np.cumsum(counts)
            ranks = np.multiply(quantiles, ends[-1] - 1)
            low, high = (values[ends.searchsorted(r, "right")] for r in (ranks, np.ceil(ranks)))
            rows.append([values[0], values[-1], mean, std, *(low + (high - low) * (ranks % 1))])
        figures = zip(_names(quantiles), np.transpose(rows)[:, :, None, None], strict=True)
        return {**dict(figures), "count": np.array([self._frames])}


def count_pixels(decoded: DecodedColumns, column: str, positions: Int64s) -> PixelCounts:
    counts = PixelCounts()
    for picture in _pictures(decoded, column, positions):
        counts.add_picture(picture)
    return counts


def _pictures(decoded: DecodedColumns, column: str, positions: Int64s) -> Iterator[NDArray[Any]]:
    for position in positions.reshape(-1, 1):  # One by one: their sizes may differ.
        yield read_rows(decoded, [column], position)[column][0].numpy()
