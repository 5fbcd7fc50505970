"""The local shuffle: an order in which few frames are decoded twice, yet batches stay mixed.

Episodes are cut into long *blocks*, and the blocks are shuffled and laid end to end. That line is
cut into *lanes*. Each lane is read forward, so it needs only a decoder or a few frames in memory,
and all lanes advance together, so each batch draws on as many as it can. Memory that is left over
shuffles each lane within *chunks*.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Int64s = NDArray[np.int64]

# A cut makes a decoder start in mid-GOP. These shares of all decoding may be wasted on cuts.
_WASTE_ON_BLOCKS = 1 / 32
_WASTE_ON_LANES = 1 / 16
_LANES_PER_BATCH_SAMPLE = 16  # More would mix no better than larger chunks do.
_AVERAGE_FILL = 0.6  # Lanes at random places in their GOPs hold half of one, give or take.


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


def plan_lanes(
    columns: Sequence[ColumnCost], stride: int, counts: Int64s, ranks: int, batch: int, budget: int
) -> Lanes:
    """Return the best-mixed order whose lanes fit in `budget` bytes on each rank."""
    waste, per_sample, overlap, gops = 1.0, 1.0, 0.0, []
    for column in columns:
        shared = max(max(column.offsets) - min(column.offsets) + 1 - stride, 0)
        fresh = min(stride, len(set(column.offsets)))
        waste = max(waste, (column.gop / 2 + shared) / stride)
        per_sample += fresh * column.picture_bytes
        overlap += shared * column.picture_bytes
        rest_of_gop = (column.gop - 1) * fresh / stride * column.picture_bytes
        gops.append((rest_of_gop, column.decoder_bytes))

    block = math.ceil(waste / _WASTE_ON_BLOCKS)
    samples_per_cut = math.ceil(waste / _WASTE_ON_LANES)
    cuts = int(counts.sum()) // ranks // samples_per_cut
    blocks = int(np.ceil(counts / block).sum()) // ranks
    for fill in (_AVERAGE_FILL, 1.0):
        # A lane holds the rest of its GOP as pictures, or its decoder if that is smaller.
        held = sum(rest * fill if rest <= decoder else decoder for rest, decoder in gops)
        per_lane = overlap + held + 1
        lanes = max(1, min(int(budget / per_lane), _LANES_PER_BATCH_SAMPLE * batch, cuts + blocks))
        if lanes <= cuts:  # Otherwise lanes begin where episodes do, and fill up all at once.
            break
    chunk = 1 + max(0, int((budget / lanes - per_lane) / per_sample))
    return Lanes(lanes, block, min(chunk, int(counts.sum())), samples_per_cut)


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
    """Return one rank's samples in reading order, and the first of each piece of a block."""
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
