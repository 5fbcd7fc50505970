"""LeRobot's features for columns that were not imported from it."""

import numpy as np

from paimon_video.errors import DataError
from paimon_video.frame_reader import read_rows
from paimon_video.lerobot_io.features import Feature
from paimon_video.media.packets import PacketTable
from paimon_video.reader.columns import DecodedColumns
from paimon_video.table.values import is_numeric

_FIRST = np.zeros(1, np.int64)


def infer_feature(decoded: DecodedColumns, column: str, fps: float) -> Feature:
    index = decoded.index
    kind = index.schema.field(column).type
    if kind == "string":
        return {"dtype": "string", "shape": [1], "names": None}
    if column not in decoded.options and not is_numeric(kind):
        raise DataError(
            f"LeRobot has no feature for the column {column!r} of {index.name}, which is {kind}. "
            "Leave it out with .select([...])."
        )
    value = read_rows(decoded, [column], _FIRST)[column][0].numpy()
    if column not in decoded.options:
        return {"dtype": value.dtype.name, "shape": list(value.shape) or [1], "names": None}
    channels, height, width = value.shape
    camera = {"shape": [height, width, channels], "names": ["height", "width", "channels"]}
    if column in index.images:
        return {"dtype": "image", **camera}
    setup = _first_table(decoded, column).packets.setup
    info = {"height": height, "width": width, "codec": setup.codec, "pix_fmt": setup.pixel_format}
    info = {f"video.{key}": v for key, v in (info | {"fps": fps, "channels": channels}).items()}
    return {"dtype": "video", **camera, "info": info | {"has_audio": False, "is_depth_map": False}}


def _first_table(decoded: DecodedColumns, column: str) -> PacketTable:
    video = decoded.index.locate(column, _FIRST)[0].item()
    return decoded.videos.get().open(decoded.index.cells[column].videos[video]).table


def infer_fps(decoded: DecodedColumns) -> float:
    index = decoded.index
    for column in index.selection.query.video_columns.intersection(decoded.options):
        read_rows(decoded, [column], _FIRST)  # Names the row if it has no frame.
        if rate := _first_table(decoded, column).frame_rate:
            return rate
    raise DataError(f"The frame rate of {index.name} is not known. Pass fps=.")
