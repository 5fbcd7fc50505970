"""LeRobot's depth features, from their stored values to millimetres."""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray

from paimon_video.decode.engine import Outcome
from paimon_video.errors import DecodeError
from paimon_video.table.group import Depth

_CODES = 4096


@functools.cache
def _by_code(depth: Depth) -> NDArray[np.float32]:
    ends = depth.low, depth.high
    low, high = (math.log(end + depth.shift) for end in ends) if depth.is_log else ends
    # In torch's float32, as LeRobot computes it, so that halves round the same way.
    metres = torch.arange(_CODES, dtype=torch.float32) * ((high - low) / (_CODES - 1)) + low
    metres = metres.exp() - depth.shift if depth.is_log else metres
    return (metres.clamp(*ends) * 1000).round().clamp(0, 65535).numpy()


def millimetres(picture: Outcome, depth: Depth, is_image: bool) -> Outcome:
    """Take a picture that was decoded with mode="raw"."""
    if isinstance(picture, DecodeError):
        return picture
    stored = picture[0]
    if is_image:
        return stored.astype(np.float32)[None] * (1000 if depth.unit == "m" else 1)
    if stored.itemsize != 2 or stored.max() >= _CODES:
        return DecodeError("it is marked as depth but holds no 12-bit codes; use mode='raw'")
    return _by_code(depth).take(stored)[None]
