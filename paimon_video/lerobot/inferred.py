"""LeRobot's features for columns that were not imported from it."""

import contextlib
import logging

import numpy as np

from paimon_video.arrays import Seconds
from paimon_video.errors import DataError, DecodeError
from paimon_video.lerobot.features import Feature
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.media.packets import PacketTable
from paimon_video.rates import whole_if_close
from paimon_video.runtime.parallel import in_threads
from paimon_video.storage.encoded import NULL
from paimon_video.table.index import FrameIndex
from paimon_video.table.times import clock_of, episode_rates
from paimon_video.table.values import is_numeric
from paimon_video.wording import argument

_FIRST = np.zeros(1, np.int64)
_JITTER = 0.025

logger = logging.getLogger("paimon_video")


def infer_feature(reader: RowReader, column: str, fps: float) -> Feature:
    index = reader.index
    kind = index.schema.field(column).type
    if kind == "string":
        return {"dtype": "string", "shape": [1], "names": None}
    if column not in reader.decodes and not is_numeric(kind):
        raise DataError(
            f"LeRobot has no feature for the column {column!r} of {index.name}, which is {kind}. "
            "Leave it out with .select([...])."
        )
    value = read_rows(reader, [column], _FIRST)[column][0].numpy()
    if column not in reader.decodes:
        return {"dtype": value.dtype.name, "shape": list(value.shape) or [1], "names": None}
    channels, height, width = value.shape
    camera = {"shape": [height, width, channels], "names": ["height", "width", "channels"]}
    if column in index.images:
        return {"dtype": "image", **camera}
    setup = _first_table(reader, column).packets.setup
    info = {"height": height, "width": width, "codec": setup.codec, "pix_fmt": setup.pixel_format}
    info = {f"video.{key}": v for key, v in (info | {"fps": fps, "channels": channels}).items()}
    return {"dtype": "video", **camera, "info": info | {"has_audio": False, "is_depth_map": False}}


def _first_table(reader: RowReader, column: str) -> PacketTable:
    video = reader.index.locate(column, _FIRST)[0].item()
    return reader.open_video(column, video).table


def infer_fps(reader: RowReader) -> float:
    """Return the one rate of all episodes: by their timestamps, or else by their videos."""
    index, stated = reader.index, _video_rates(reader)
    measured = episode_rates(index)
    # A clock jitters, so where it agrees with the video, the video's round figure is meant.
    rates = np.where(
        np.isnan(measured) | (np.abs(stated / measured - 1) < _JITTER), stated, measured
    )
    if np.isnan(rates).all():
        raise DataError(f"The frame rate of {index.name} is not known. Pass {argument('fps')}.")
    ends = int(np.nanargmin(rates)), int(np.nanargmax(rates))
    if rates[ends[1]] > rates[ends[0]] * (1 + 2 * _JITTER):
        slow, fast = (
            f"{index.group_key} {index.sequences.keys[n].as_py()!r} has {rates[n]:.4g}"
            for n in ends
        )
        raise DataError(
            f"A LeRobot dataset has one rate, but in {index.name} {slow} fps and {fast}. "
            f"Select episodes of one rate, or pass {argument('fps')} to play them all at that."
        )
    return whole_if_close(float(np.nanmedian(rates)))


def _video_rates(reader: RowReader) -> Seconds:
    index, starts = reader.index, reader.index.sequences.starts
    column = next((name for name in reader.decodes if name not in index.images), None)
    if column is None:
        return np.full(len(starts), np.nan)
    read_rows(reader, [column], _FIRST)  # Names the row if it has no frame.

    def rate(video: int) -> float | None:
        with contextlib.suppress(DecodeError):  # Reported with its row when it is copied.
            return None if video == NULL else reader.open_video(column, video).table.frame_rate
        return None

    videos, places = np.unique(index.locate(column, starts)[0], return_inverse=True)
    return np.array(in_threads(rate, videos.tolist()), float)[places]


def warn_of_new_times(index: FrameIndex, fps: float) -> None:
    """LeRobot finds frames by time, so an exported row's timestamp is its number over `fps`."""
    if (times := clock_of(index)) is None:
        return
    if moved := [sequence for sequence, _, _ in times.out_of_step(fps, 0.5 / fps)]:
        logger.warning(
            "The timestamps of %d episodes, such as %r, do not follow %g fps. The export "
            "gives them new ones that do.",
            *(len(moved), index.sequences.keys[moved[0]].as_py(), fps),
        )
