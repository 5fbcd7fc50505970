"""What FFmpeg gives when it decodes a file from start to end. Uses none of our code."""

import functools
import struct

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tests.support.needs import HAS_OLD_PYAV


def _upright(rgb, frame):
    """Send each pixel where the display matrix says: (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return rgb
    a, b, _, c, d = (round(value / 65536) for value in struct.unpack("9i", bytes(matrix))[:5])
    y, x = np.mgrid[: rgb.shape[0], : rgb.shape[1]]
    columns, rows = a * x + c * y, b * x + d * y
    columns, rows = columns - columns.min(), rows - rows.min()
    out = np.empty((rows.max() + 1, columns.max() + 1, rgb.shape[2]), rgb.dtype)
    out[rows, columns] = rgb
    return out


def decoded_frames(path):
    with av.open(str(path)) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                continue  # As the ffmpeg command does, before a cut stream's first keyframe.


def _converted(reformatter, frame, layout):
    if not HAS_OLD_PYAV:
        return reformatter.reformat(frame, format=layout, threads=1)
    # Its reformatter ignores colour tags, which FFmpeg's scale filter follows.
    graph = av.filter.Graph()
    source = f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1/1"
    graph.link_nodes(
        graph.add("buffer", f"{source}:colorspace={frame.colorspace}:range={frame.color_range}"),
        graph.add("scale", "flags=bilinear:threads=1"),
        graph.add("format", layout),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    return graph.pull()


@functools.lru_cache(16)
def plain_decode(path, layout="rgb24"):
    """Return every frame as `[C, H, W]`."""
    reformatter = VideoReformatter()
    pictures = []
    for frame in decoded_frames(path):
        array = np.atleast_3d(_converted(reformatter, frame, layout).to_ndarray())
        pictures.append(_upright(array, frame).transpose(2, 0, 1).copy())
    return pictures


def assert_frames(actual, path, numbers, bound=None):
    truth = plain_decode(path)
    assert len(actual) == len(numbers)
    for frame, number in zip(actual, numbers, strict=True):
        if not np.array_equal(frame.numpy(), truth[number]):
            assert bound, f"frame {number} of {path.name} differs"
            difference = np.abs(frame.numpy().astype(int) - truth[number])
            assert difference.mean() <= bound[0] and difference.max() <= bound[1]
