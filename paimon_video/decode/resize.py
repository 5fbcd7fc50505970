"""Resize 8-bit planes, with antialiasing. They are NumPy arrays, or tensors on a GPU."""

from typing import Any

import numpy as np
from PIL import Image


def resized(planes: Any, height: int, width: int) -> Any:
    if not isinstance(planes[0], np.ndarray):
        from paimon_video.decode import cuda  # Loads torch, which helpers do without.

        return cuda.resized(planes, height, width)
    size, way = (width, height), Image.Resampling.BILINEAR
    return tuple(np.asarray(Image.fromarray(plane).resize(size, way)) for plane in planes)
