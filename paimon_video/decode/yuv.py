"""Pictures that stay in YUV 4:2:0 until their place in a batch is known.

That saves a copy of each, and the disk cache keeps them in half the bytes.
"""

import functools
import threading
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from paimon_video.decode.colours import FrameKind, conversion, noise_frame
from paimon_video.decode.planes import Planes, plane_array, upright
from paimon_video.decode.swscale import Scaler
from paimon_video.media.codec import Orientation

_FULL_RANGE = 2
_PLAIN_COLORSPACES = 1, 2, 4, 5, 6, 7, 9  # Those that every FFmpeg converts.
_VECTOR = 16  # libswscale writes this many pixels at once, even past the end of a line.
_SCALERS_PER_THREAD = 128
_TILE = 128  # A part is a multiple of this in size, so that few scalers are set up.


def can_stay_yuv(kind: FrameKind) -> bool:
    """Whether its RGB follows from its samples and its kind. Odd sizes depend on more."""
    return (
        kind.layout in ("yuv420p", "yuvj420p")
        and kind.height % 2 == kind.width % 2 == 0
        and kind.colorspace in _PLAIN_COLORSPACES
    )


class Yuv(NamedTuple):
    """A progressive frame that `can_stay_yuv`, and is wanted as RGB at its own size."""

    # A decoder's frame, or the three planes one after another.
    samples: av.VideoFrame | NDArray[np.uint8]
    kind: FrameKind
    orientation: Orientation

    def planes(self) -> tuple[NDArray[Any], ...]:
        if isinstance(self.samples, av.VideoFrame):
            return tuple(map(plane_array, self.samples.planes))
        return (self.samples[None],)

    @property
    def is_direct(self) -> bool:
        """Whether `write` can be used."""
        return self.orientation == _UPRIGHT and _is_direct_exact(self.kind)

    def write(self, out: NDArray[np.uint8], top: int = 0, left: int = 0) -> None:
        """Convert into a contiguous `[3, H, W]` array, from an even row and column on."""
        if isinstance(self.samples, av.VideoFrame):
            y, u, v = self.samples.planes
            addresses: tuple[int, ...] = y.buffer_ptr, u.buffer_ptr, v.buffer_ptr
            strides = y.line_size, u.line_size, v.line_size
        else:
            start, width = self.samples.ctypes.data, self.kind.width
            luma = self.kind.height * width
            addresses = start, start + luma, start + luma * 5 // 4
            strides = width, width // 2, width // 2
        kind = self.kind
        if out.shape[1:] != (kind.height, kind.width):
            kind = kind._replace(height=out.shape[1], width=out.shape[2])
            places = zip(addresses, strides, (1, 2, 2), strict=True)
            addresses = tuple(at + top // n * stride + left // n for at, stride, n in places)
        _thread.scaler(kind).convert(addresses, strides, out.ctypes.data)

    def part(self, top: int, left: int, height: int, width: int) -> Planes:
        """Return a part of `to_rgb()`, and convert little more than that."""
        if not self.is_direct or not _are_parts_exact(self.kind):
            return tuple(plane[top : top + height, left : left + width] for plane in self.to_rgb())
        first_row, rows = _around(top, height, self.kind.height)
        first_column, columns = _around(left, width, self.kind.width)
        self.write(rgb := np.empty((3, rows, columns), np.uint8), first_row, first_column)
        return rgb[:, top - first_row :, left - first_column :][:, :height, :width]

    def to_rgb(self) -> Planes:
        kind, frame = self.kind, self.samples
        if self.is_direct:
            self.write(rgb := np.empty((3, kind.height, kind.width), np.uint8))
            return rgb
        if not isinstance(frame, av.VideoFrame):
            frame = _as_frame(frame, kind)
        return upright(conversion(kind, kind.height, kind.width, "rgb")(frame), self.orientation)


Picture = Planes | Yuv

_UPRIGHT = Orientation()


def as_planes(picture: Picture) -> Planes:
    return picture.to_rgb() if isinstance(picture, Yuv) else picture


def _as_frame(samples: NDArray[np.uint8], kind: FrameKind) -> av.VideoFrame:
    """Copy them into padded lines, as a decoder's are. Unpadded, PyAV 15 gives other pixels."""
    frame, luma = av.VideoFrame(kind.width, kind.height, kind.layout), kind.height * kind.width
    frame.colorspace, frame.color_range = kind.colorspace, kind.levels
    for plane, values in zip(frame.planes, np.split(samples, [luma, luma * 5 // 4]), strict=True):
        plane_array(plane)[...] = values.reshape(plane.height, plane.width)
    return frame


def _around(start: int, length: int, whole: int) -> tuple[int, int]:
    """Return the start and length of whole tiles around a span. They begin as a vector does."""
    first = start - start % _VECTOR
    length = min(-(-(start + length - first) // _TILE) * _TILE, whole)
    return min(first, whole - length), length


def _new_scaler(kind: FrameKind) -> Scaler:
    is_full = kind.levels == _FULL_RANGE or kind.layout == "yuvj420p"
    return Scaler(kind.height, kind.width, kind.colorspace, is_full)


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.scaler = functools.lru_cache(_SCALERS_PER_THREAD)(_new_scaler)


_thread = _PerThread()


@functools.lru_cache(1024)
def _is_direct_exact(kind: FrameKind) -> bool:
    """Whether `write` gives what PyAV gives, and touches nothing else. Try it on noise."""
    if kind.width % _VECTOR:
        return False
    frame, size = noise_frame(kind), 3 * kind.height * kind.width
    room = np.zeros(size + 4 * kind.width, np.uint8)
    out = room[:size].reshape(3, kind.height, kind.width)
    try:
        Yuv(frame, kind, _UPRIGHT).write(out)
    except OSError:
        return False
    truth = conversion(kind, kind.height, kind.width, "rgb")(frame)
    return np.array_equal(out, truth) and not room[size:].any()


@functools.lru_cache(1024)
def _are_parts_exact(kind: FrameKind) -> bool:
    """Whether a pixel's colour depends on no neighbour, so that a part converts as the whole."""
    if min(kind.height, kind.width) <= _TILE + _VECTOR:
        return False
    noise, part = Yuv(noise_frame(kind), kind, _UPRIGHT), np.empty((3, _TILE, _TILE), np.uint8)
    noise.write(part, _VECTOR, _VECTOR)
    inside = slice(_VECTOR, _VECTOR + _TILE)
    return np.array_equal(part, np.asarray(noise.to_rgb())[:, inside, inside])
