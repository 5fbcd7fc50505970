"""How `memory` is shared out, and the local shuffle that fits in it."""

import contextlib
import math

import numpy as np

from paimon_video.batch import Recipe
from paimon_video.decode.pool import decoder_bytes, picture_bytes
from paimon_video.errors import DecodeError
from paimon_video.plan.lanes import ColumnCost, Lanes, plan_lanes

MEMORY = 2 << 30
MOST_BATCHES_AHEAD = 2

_VIDEOS_SAMPLED = 16
_HEADROOM = 0.9  # What lanes hold varies around the plan.


def for_batches(memory: int, local: bool) -> int:
    """Return the bytes for batches that are being filled. The rest is for decoders and frames."""
    return memory // (4 if local else 2)


def lanes_for(recipe: Recipe, world_size: int, batch_size: int, memory: int) -> Lanes | None:
    """Return the local shuffle's layout, or None if there is nothing to decode."""
    costs = [cost for name in recipe.decoded.options if (cost := _cost(recipe, name))]
    if not costs:
        return None
    windows = recipe.windows
    budget = int((memory - for_batches(memory, local=True)) * _HEADROOM)
    return plan_lanes(costs, windows.shape.stride, windows.counts, world_size, batch_size, budget)


def _cost(recipe: Recipe, column: str) -> ColumnCost | None:
    """Estimate from a few videos, which are the same on every rank."""
    decoded = recipe.decoded
    videos = decoded.index.cells[column].videos
    found = []
    for video in np.random.RandomState(0).permutation(len(videos))[:_VIDEOS_SAMPLED].tolist():
        with contextlib.suppress(DecodeError):
            table = decoded.videos.get().open(videos[video]).table
            gops = np.diff(table.start_frames_as_listed, append=len(table)).astype(float)
            around_a_frame = (gops**2).sum() / gops.sum()
            size = picture_bytes(table.packets.setup, decoded.options[column])
            if column in decoded.index.images:  # Only decoding one shows its size.
                shape, dtype = decoded.picture_type(column, video)
                size = math.prod(shape) * dtype.itemsize
            found.append((size, decoder_bytes(table.packets.setup), around_a_frame))
    if not found:
        return None
    picture, decoder, gop = np.mean(found, axis=0).tolist()
    return ColumnCost(picture, decoder, gop, recipe.windows.shape.offsets[column])
