"""A decoded frame to an upright picture of the size and mode that were asked for."""

import functools
import threading
from typing import Any, NamedTuple, cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from paimon_video import limits
from paimon_video.decode.images import EncodedImage
from paimon_video.decode.planes import Planes, nearest, plane_array, stored_planes
from paimon_video.errors import DecodeError
from paimon_video.media import compat
from paimon_video.media.codec import Orientation
from paimon_video.options import Decode

_REFORMATTERS_PER_THREAD = 16
_PLAIN_COLORSPACES = 1, 2, 4, 5, 6, 7, 9  # Those that every FFmpeg converts.


class _PerThread(threading.local):
    def __init__(self) -> None:
        # One for each kind of conversion, as setting one up costs more than a frame does.
        self.reformatter = functools.lru_cache(_REFORMATTERS_PER_THREAD)(
            lambda *kind: VideoReformatter()
        )


_thread = _PerThread()


class YuvTags(NamedTuple):
    """All besides its samples that decides which RGB a `Yuv` gives."""

    is_jpeg: bool  # FFmpeg has a pixel format of its own for full range.
    colorspace: int
    levels: int
    orientation: Orientation


class Yuv:
    """An 8-bit 4:2:0 frame that is wanted as RGB at its own size, and is not yet converted."""

    def __init__(self, frame: av.VideoFrame, orientation: Orientation) -> None:
        self._frame, self._orientation = frame, orientation

    @classmethod
    def from_samples(cls, samples: NDArray[np.uint8], tags: YuvTags) -> "Yuv":
        """Take the three planes one after another, as `[H * 3 / 2, W]`. They are not copied."""
        frame = av.VideoFrame.from_numpy_buffer(samples, "yuvj420p" if tags.is_jpeg else "yuv420p")
        frame.colorspace, frame.color_range = tags.colorspace, tags.levels
        return cls(frame, tags.orientation)

    @property
    def tags(self) -> YuvTags:
        frame = self._frame
        is_jpeg = frame.format.name == "yuvj420p"
        return YuvTags(is_jpeg, frame.colorspace, frame.color_range, self._orientation)

    def planes(self) -> tuple[NDArray[Any], ...]:
        return tuple(map(plane_array, self._frame.planes))

    def to_rgb(self) -> Planes:
        frame = self._frame
        return _upright(_rgb(frame, frame.height, frame.width), self._orientation)


def _is_told_by_tags(frame: av.VideoFrame) -> bool:
    """Odd sizes and fields take FFmpeg's general scaler, which looks at more than `YuvTags`."""
    return (
        frame.format.name in ("yuv420p", "yuvj420p")
        and frame.height % 2 == frame.width % 2 == 0
        and not frame.interlaced_frame
        and frame.colorspace in _PLAIN_COLORSPACES
    )


def to_picture(
    raw: Any, orientation: Orientation, options: Decode, takes_yuv: bool = False
) -> Planes | Yuv:
    if isinstance(raw, EncodedImage):
        return raw.to_picture(options)
    if options.on_gpu:
        from paimon_video.decode import cuda  # Loads torch, which helpers do without.

        # A tensor does all that is asked of a picture.
        return cast(Planes, cuda.finish(raw.to_rgb(), orientation, options))
    frame = raw if isinstance(raw, av.VideoFrame) else raw.to_av()
    step = -1 if orientation.transpose else 1
    height, width = options.output_size(*(frame.height, frame.width)[::step])
    limits.check(height * width, limits.PIXELS, "pixels in a resized picture")
    if options.mode == "raw":
        return nearest(_upright(stored_planes(frame), orientation), height, width)
    height, width = (height, width)[::step]
    is_own_size = (height, width) == (frame.height, frame.width)
    if takes_yuv and is_own_size and options.mode == "rgb" and _is_told_by_tags(frame):
        return Yuv(frame, orientation)
    try:
        convert = _rgb if options.mode == "rgb" else _gray
        return _upright(convert(frame, height, width), orientation)
    except av.FFmpegError as error:
        raise DecodeError(f"FFmpeg cannot convert its colours ({error.strerror})") from error


def _upright(planes: Planes, orientation: Orientation) -> Planes:
    if not any(orientation):
        return planes
    rows, columns = (-1 if flip else 1 for flip in orientation[1:])
    return tuple((p.T if orientation.transpose else p)[::rows, ::columns] for p in planes)


def _reformat(frame: av.VideoFrame, height: int, width: int, layout: str) -> av.VideoFrame:
    kind = frame.format.name, frame.height, frame.width, frame.colorspace, frame.color_range
    reformatter = _thread.reformatter(*kind, height, width, layout)
    return compat.reformat(reformatter, frame, width, height, layout)


def _gray(frame: av.VideoFrame, height: int, width: int) -> Planes:
    return (plane_array(_reformat(frame, height, width, "gray").planes[0]),)


def _rgb(frame: av.VideoFrame, height: int, width: int) -> Planes:
    resizing = (height, width) != (frame.height, frame.width)
    # Planar output also keeps full colour resolution when resizing; packed output halves it.
    if resizing or _planar_is_exact(
        frame.format.name, height, width, frame.colorspace, frame.color_range
    ):
        return _planar_rgb(frame, height, width)
    return _packed_rgb(frame)


def _planar_rgb(frame: av.VideoFrame, height: int, width: int) -> Planes:
    green, blue, red = map(plane_array, _reformat(frame, height, width, "gbrp").planes)
    return red, green, blue


def _packed_rgb(frame: av.VideoFrame) -> Planes:
    rgb = _reformat(frame, frame.height, frame.width, "rgb24")
    samples = plane_array(rgb.planes[0], channels=3)
    return samples[:, 0::3], samples[:, 1::3], samples[:, 2::3]


@functools.lru_cache(1024)
def _planar_is_exact(layout: str, height: int, width: int, colorspace: int, levels: int) -> bool:
    """Whether the much faster planar conversion equals the plain, packed one.

    That depends on the format, the size, the CPU and the FFmpeg version, so try it on noise.
    """
    if layout not in ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuv444p", "gbrp"):
        return False
    frame = av.VideoFrame(width, height, layout)
    frame.colorspace, frame.color_range = colorspace, levels
    random = np.random.default_rng(0)
    for plane in frame.planes:
        plane.update(random.bytes(plane.buffer_size))
    return all(map(np.array_equal, _planar_rgb(frame, height, width), _packed_rgb(frame)))
