"""Statistics of numbers and of pixels."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from paimon_video.arrays import Int64s
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader

QUANTILES = 0.01, 0.1, 0.5, 0.9, 0.99

Stats = dict[str, NDArray[Any]]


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


def count_pixels(reader: RowReader, column: str, positions: Int64s) -> PixelCounts:
    counts = PixelCounts()
    for picture in _pictures(reader, column, positions):
        counts.add_picture(picture)
    return counts


def _pictures(reader: RowReader, column: str, positions: Int64s) -> Iterator[NDArray[Any]]:
    for position in positions.reshape(-1, 1):  # One by one: their sizes may differ.
        yield read_rows(reader, [column], position)[column][0].numpy()
