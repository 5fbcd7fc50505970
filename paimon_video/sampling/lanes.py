"""The local shuffle: an order in which few frames are decoded twice, yet batches stay mixed.

Episodes are cut into long *blocks*, and the blocks are shuffled and laid end to end. That line is
cut into *lanes*. Each lane is read forward, so it needs only a decoder or a few frames in memory,
and all lanes advance together, so each batch draws on as many as it can. Memory that is left over
shuffles each lane within *chunks*.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paimon_video.arrays import Int64s

# A cut makes a decoder start in mid-GOP. These shares of all decoding may be wasted on cuts.
_WASTE_ON_BLOCKS = 1 / 32
_WASTE_ON_LANES = 1 / 16
_LANES_PER_BATCH_SAMPLE = 16  # More would mix no better than larger chunks do.
_AVERAGE_FILL = 0.6  # Lanes at random places in their GOPs hold half of one, give or take.
_LANES_ENOUGH_PER_BATCH_SAMPLE = 2
_WORTH_A_CUT = 0.75  # Of the memory that a lane needs without it.
_MOST_GAPS_TRIED = 16
_BATCHES_LOOKED_AT = 64


class Lanes(NamedTuple):
    """All lengths are in samples. Loader checkpoints store these, so they never change meaning."""

    lanes: int
    block: int
    chunk: int
    samples_per_cut: int  # A lane may begin inside a block once for this many samples.


class ColumnCost(NamedTuple):
    picture_bytes: float
    decoder_bytes: float
    gop: float
    offsets: tuple[int, ...]
    gap: int | None = None  # The most rows between two offsets that one stretch bridges.

    def spans(self) -> list[list[int]]:
        """Return the sorted offsets of each stretch that a lane reads of this column."""
        offsets = sorted(set(self.offsets))
        numbers = spans_of(tuple(offsets), self.gap).tolist()
        pairs = itertools.groupby(zip(numbers, offsets, strict=True), lambda pair: pair[0])
        return [[offset for _, offset in own] for _, own in pairs]


def spans_of(offsets: tuple[int, ...], gap: int | None) -> Int64s:
    """Number the offsets by their span. One ends where more than `gap` rows lie before the next."""
    distinct = np.unique(offsets)
    if gap is None:
        return np.zeros(len(offsets), np.int64)
    numbers: Int64s = np.r_[0, np.cumsum(np.diff(distinct) > gap)]
    return numbers[distinct.searchsorted(offsets)]


def with_gaps(
    columns: Mapping[str, ColumnCost], stride: int, batch: int, budget: int
) -> dict[str, ColumnCost]:
    """Read distant offsets as stretches of their own, where holding all between them mixes badly.

    With offsets [-300, 0], one stretch holds 300 pictures and decodes each frame once. Two hold
    next to none and decode each frame twice. So gaps are cut only while lanes are too few.
    """
    best = dict(columns)
    steps = (np.diff(np.unique(column.offsets)).tolist() for column in columns.values())
    distances = sorted({step for own in steps for step in own if step > stride}, reverse=True)
    for distance in distances[:_MOST_GAPS_TRIED]:
        needed = _lane_bytes(best, stride, 1.0)
        if budget / needed >= _LANES_ENOUGH_PER_BATCH_SAMPLE * batch:
            break
        cut = {name: column._replace(gap=distance - 1) for name, column in columns.items()}
        if _lane_bytes(cut, stride, 1.0) < _WORTH_A_CUT * needed:
            best = cut
    return best


def cut_cost(columns: Mapping[str, ColumnCost], stride: int) -> float:
    """Return how many samples' worth of decoding is wasted by starting in the middle of a video."""
    wasted = (
        column.gop / 2 + _shared(span, stride)
        for column in columns.values()
        for span in column.spans()
    )
    return max(1.0, max(wasted, default=0) / stride)


def _shared(span: list[int], stride: int) -> int:
    """Return the frames that one sample leaves for the next."""
    return max(span[-1] - span[0] + 1 - stride, 0)


def _lane_bytes(columns: Mapping[str, ColumnCost], stride: int, fill: float) -> float:
    total = 1.0
    for column in columns.values():
        for span in column.spans():
            rest = (column.gop - 1) * min(stride, len(span)) / stride * column.picture_bytes
            total += _shared(span, stride) * column.picture_bytes
            # It holds the rest of its GOP as pictures, or its decoder if that is smaller.
            total += rest * fill if rest <= column.decoder_bytes else column.decoder_bytes
    return total


def plan_lanes(
    columns: Mapping[str, ColumnCost],
    stride: int,
    counts: Int64s,
    ranks: int,
    batch: int,
    budget: int,
) -> Lanes:
    """Return the best-mixed order whose lanes fit in `budget` bytes on each rank."""
    waste = cut_cost(columns, stride)
    per_sample = 1 + sum(
        min(stride, len(span)) * column.picture_bytes
        for column in columns.values()
        for span in column.spans()
    )
    block = math.ceil(waste / _WASTE_ON_BLOCKS)
    samples_per_cut = math.ceil(waste / _WASTE_ON_LANES)
    cuts = int(counts.sum()) // ranks // samples_per_cut
    blocks = int(np.ceil(counts / block).sum()) // ranks
    for fill in (_AVERAGE_FILL, 1.0):
        per_lane = _lane_bytes(columns, stride, fill)
        lanes = max(1, min(int(budget / per_lane), _LANES_PER_BATCH_SAMPLE * batch, cuts + blocks))
        if lanes <= cuts:  # Otherwise lanes begin where episodes do, and fill up all at once.
            break
    chunk = 1 + max(0, int((budget / lanes - per_lane) / per_sample))
    return Lanes(lanes, block, min(chunk, int(counts.sum())), samples_per_cut)


def mixing(order: Int64s, counts: Int64s, batch: int) -> tuple[float, float]:
    """Return the sequences in a usual batch of `order`, and in one of a uniform shuffle."""
    batch = min(batch, len(order))
    firsts = np.linspace(0, len(order) - batch, _BATCHES_LOOKED_AT).astype(np.int64)
    sequences = np.cumsum(counts).searchsorted(order[firsts[:, None] + np.arange(batch)], "right")
    found = 1 + (np.diff(np.sort(sequences)) != 0).sum(axis=1).mean()
    return float(found), float((1 - (1 - counts / counts.sum()) ** batch).sum())


def shuffle_blocks(
    samples: Int64s, sequence_ends: Int64s, lanes: Lanes, random: np.random.RandomState
) -> tuple[Int64s, NDArray[np.bool_]]:
    """Return the sorted `samples` block by block, and where each block begins."""
    sequences = np.searchsorted(sequence_ends, samples, side="right")
    counts = np.diff(sequence_ends, prepend=0)
    # Long episodes are cut elsewhere each epoch. One that fits in a block stays whole.
    shifts = (random.random_sample(len(counts)) * lanes.block).astype(np.int64)
    shifts = np.where(counts > lanes.block, shifts, 0) - (sequence_ends - counts)
    blocks = (samples + shifts[sequences]) // lanes.block
    begins = np.r_[True, (np.diff(blocks) != 0) | (np.diff(sequences) != 0)]
    ids = np.cumsum(begins) - 1
    order = np.argsort(random.permutation(int(ids[-1]) + 1)[ids], kind="stable")
    return samples[order], begins[order]


def interleave(
    samples: Int64s, begins: NDArray[np.bool_], lanes: Lanes, random: np.random.RandomState
) -> tuple[Int64s, Int64s]:
    """Return one rank's samples in reading order, and the first of each run that one lane reads."""
    total = len(samples)
    count = min(lanes.lanes, total)
    places = (np.arange(count) + random.uniform(-0.25, 0.25, count)) * total / count
    bounds = np.clip(np.round(places).astype(np.int64), 0, total - 1)
    bounds[0] = 0
    # Bounds beyond the cuts that we can afford move to the nearest beginning of a block.
    edges = np.r_[0, np.flatnonzero(begins[1:]) + 1, total]
    after = np.searchsorted(edges, bounds, side="right")
    nearest = edges[after - (bounds - edges[after - 1] <= edges[after] - bounds)]
    bounds = np.where(random.permutation(count) < total // lanes.samples_per_cut, bounds, nearest)
    bounds = np.unique(bounds[bounds < total])

    lengths = np.diff(bounds, append=total)
    lane = np.repeat(np.arange(len(bounds)), lengths)
    step = np.arange(total) - bounds[lane]
    phases = (random.random_sample(len(bounds)) * lanes.chunk).astype(np.int64)
    chunks = np.where(lengths[lane] > lanes.chunk, (step + phases[lane]) // lanes.chunk, 0)
    shuffled = samples[np.lexsort((random.random_sample(total), chunks, lane))]
    times = (step + random.random_sample(total)) / lengths[lane]
    return shuffled[np.argsort(times, kind="stable")], np.sort(
        samples[np.union1d(edges[:-1], bounds)]
    )
