"""LeRobot's features for columns that were not imported from it."""

import numpy as np

from paimon_video.errors import DataError
from paimon_video.lerobot.features import Feature
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.media.packets import PacketTable
from paimon_video.table.values import is_numeric

_FIRST = np.zeros(1, np.int64)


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
    index = reader.index
    for column in index.selection.query.video_columns.intersection(reader.decodes):
        read_rows(reader, [column], _FIRST)  # Names the row if it has no frame.
        if rate := _first_table(reader, column).frame_rate:
            return rate
    raise DataError(f"The frame rate of {index.name} is not known. Pass fps=.")
