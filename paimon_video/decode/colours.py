"""A PyAV frame to RGB or gray planes of some size."""

import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import av
import numpy as np

from paimon_video.decode.planes import Planes, plane_array
from paimon_video.media import compat

_CONVERSIONS_PER_THREAD = 16

Conversion = Callable[[av.VideoFrame], Planes]


class FrameKind(NamedTuple):
    """All about a frame that a conversion is set up for."""

    layout: str  # FFmpeg's pixel format.
    height: int
    width: int
    colorspace: int
    levels: int


def noise_frame(kind: FrameKind) -> av.VideoFrame:
    """Return a frame on which two conversions differ, if they ever do."""
    frame = av.VideoFrame(kind.width, kind.height, kind.layout)
    frame.colorspace, frame.color_range = kind.colorspace, kind.levels
    random = np.random.default_rng(0)
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    return frame


def conversion(kind: FrameKind, height: int, width: int, mode: str) -> Conversion:
    """Return this thread's way from frames of a kind to RGB or gray of a size."""
    if mode == "gray":
        return _thread.conversion(kind, height, width, "gray")
    # Planar output also keeps full colour resolution when resizing; packed output halves it.
    is_planar = (height, width) != (kind.height, kind.width) or _planar_is_exact(kind)
    return _thread.conversion(kind, height, width, "gbrp" if is_planar else "rgb24")


@functools.lru_cache(1024)
def _planar_is_exact(kind: FrameKind) -> bool:
    """Whether the much faster planar conversion equals the plain, packed one.

    That depends on the format, the size, the CPU and the FFmpeg version, so try it on noise.
    """
    if kind.layout not in ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "gbrp"):
        return False
    frame, size = noise_frame(kind), (kind.height, kind.width)
    planar, packed = (_new_conversion(kind, *size, to)(frame) for to in ("gbrp", "rgb24"))
    return all(map(np.array_equal, planar, packed))


def _new_conversion(kind: FrameKind, height: int, width: int, layout: str) -> Conversion:
    reformat = compat.reformatting(kind.layout, kind.colorspace, kind.levels, width, height, layout)

    def convert(frame: av.VideoFrame) -> Planes:
        planes = reformat(frame).planes
        if layout == "gray":
            return (plane_array(planes[0]),)
        if layout == "rgb24":
            samples = plane_array(planes[0], channels=3)
            return samples[:, 0::3], samples[:, 1::3], samples[:, 2::3]
        green, blue, red = map(plane_array, planes)
        return red, green, blue

    return convert


class _PerThread(threading.local):
    def __init__(self) -> None:
        # Setting one up costs more than a frame does.
        self.conversion = functools.lru_cache(_CONVERSIONS_PER_THREAD)(_new_conversion)


_thread = _PerThread()
