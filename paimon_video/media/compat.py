"""What differs between releases of PyAV. LeRobot pins release 15."""

from typing import Any

import av
from av.video.codeccontext import VideoCodecContext
from av.video.reformatter import VideoReformatter

HAS_SIDE_DATA = hasattr(av.Packet, "has_sidedata")

_HAS_REORDER_DEPTH = hasattr(VideoCodecContext, "reorder_depth")
_FOLLOWS_COLOUR_TAGS = int(av.__version__.partition(".")[0]) >= 17
_LIMITED, _FULL = 1, 2  # AVColorRange.
_BT601, _BT601_AGAIN = 5, 6
_OTHER_MATRICES = (1, 4, 7, 9, 10)  # BT.709, FCC, SMPTE 240M and BT.2020.


def reorder_depth(context: VideoCodecContext) -> int:
    return context.reorder_depth if _HAS_REORDER_DEPTH else int(context.has_b_frames)


def set_reorder_depth(context: VideoCodecContext, depth: int) -> None:
    if _HAS_REORDER_DEPTH:
        context.reorder_depth = depth
    elif depth and context.name == "h264":  # Hold back as many frames as the level allows.
        context.options = {**context.options, "strict": "strict"}


def reformat(
    reformatter: VideoReformatter, frame: av.VideoFrame, width: int, height: int, layout: str
) -> av.VideoFrame:
    """Convert a frame by its own colour tags."""
    if _FOLLOWS_COLOUR_TAGS:
        # More threads would hang a child that is forked later.
        return reformatter.reformat(frame, width, height, layout, threads=1)
    return reformatter.reformat(frame, width, height, layout, **_colour_tags(frame, layout))


def _colour_tags(frame: av.VideoFrame, layout: str) -> dict[str, Any]:
    """Older releases assume limited BT.601 unless the source and the destination differ."""
    name = frame.format.name
    matrix = frame.colorspace if frame.colorspace in _OTHER_MATRICES else _BT601
    is_full = frame.color_range == _FULL or name.startswith("yuvj")
    if not name.startswith(("yuv", "nv", "uyvy", "yuyv")) or (matrix == _BT601 and not is_full):
        return {}
    return {
        "src_colorspace": _BT601 if layout == "gray" else matrix,
        "dst_colorspace": _BT601_AGAIN,
        "src_color_range": _FULL if is_full else _LIMITED,
        "dst_color_range": _FULL,
    }


def to_limited_yuv(reformatter: VideoReformatter, rgb: av.VideoFrame, layout: str) -> av.VideoFrame:
    """Convert to limited-range BT.601, for an encoder."""
    if not _FOLLOWS_COLOUR_TAGS:
        return reformatter.reformat(rgb, format=layout)
    return reformatter.reformat(
        rgb, format=layout, dst_colorspace=_BT601, dst_color_range=_LIMITED, threads=1
    )
