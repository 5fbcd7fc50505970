"""Import video files."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pypaimon.multimodal.table import MultimodalTable

from paimon_video import checks
from paimon_video.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    PaimonVideoError,
    settle,
)
from paimon_video.runtime.parallel import in_threads_if_slow
from paimon_video.table.location import Location, Options
from paimon_video.writing.files import VideoFile, check_video
from paimon_video.writing.fitting import CheckedEpisode, Episodes
from paimon_video.writing.rows import to_table
from paimon_video.writing.spread import Spread
from paimon_video.writing.writer import EPISODE, FRAME, Destination, without_keys

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Episode:
    """One recording: a video for each camera, and what else is known about each frame.

    Args:
        videos: the file of each video column.
        rows: one row for each frame: a dict of columns, a list of dicts, a DataFrame or an
            Arrow table. Columns may be NumPy arrays or tensors of any rank.
        first_frame: give it if `rows` cover only a part of the videos, from this frame on.
    """

    videos: Mapping[str, PathLike]
    rows: Any = None
    first_frame: int | None = None


def import_videos(
    videos: Iterable[PathLike | Episode],
    location: Location,
    *,
    options: Options = None,
    skip_bad: bool = False,
    ray: bool = False,
    progress: bool = True,
    ragged: str | Iterable[str] = (),
) -> MultimodalTable:
    """Add an episode for each item to the table at `location`, which is created if need be.

    Every video is checked first, none is re-encoded, and all rows appear in one commit.

    Args:
        skip_bad: leave out the items that have a bad file, with a warning for each.
        ray: check and write on the Ray cluster, whose workers must see the files and the table.
        ragged: array columns whose shape may differ from the table's. Others are refused.
    """
    destination = Destination(location, options, ragged)
    items = [videos] if isinstance(videos, str | os.PathLike | Episode) else list(videos)
    if not items:
        raise ArgumentError("There are no videos to import.")
    paths = [_paths(item) for item in items]
    found = check_videos((path for item in paths for path in item.values()), progress, ray)
    files = {path: file for path, file in found.items() if isinstance(file, VideoFile)}
    problems = [("", error) for error in found.values() if isinstance(error, PaimonVideoError)]
    settle(problems, len(found), "video", skip_bad)

    def episode(number: int) -> CheckedEpisode:
        item, columns = items[number], paths[number]
        name = f"item {number} ({', '.join(columns.values())})"
        cameras = {column: files[path] for column, path in columns.items()}
        if isinstance(item, Episode):
            return checked_episode(name, cameras, item.rows, item.first_frame)
        rows = {"path": pa.repeat(columns["video"], len(cameras["video"]))}
        return checked_episode(name, cameras, rows, None)

    whole = [
        n for n, columns in enumerate(paths) if all(path in files for path in columns.values())
    ]
    return destination.append(Episodes(episode, whole), progress, ray)


def _paths(item: PathLike | Episode) -> dict[str, str]:
    videos = item.videos if isinstance(item, Episode) else {"video": item}
    if not isinstance(videos, Mapping) or not videos:
        raise ArgumentTypeError(f"Episode(videos=) takes {{column: path}}, not {videos!r}.")
    for column, path in videos.items():
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"A video is given by its path, not {type(path).__name__}.")
        if not isinstance(column, str) or not column or "," in column or column != column.strip():
            raise ArgumentError(f"{column!r} cannot name a video column.")
    return {column: os.fspath(path) for column, path in videos.items()}


def check_videos(
    paths: Iterable[str], progress: bool, ray: bool = False
) -> dict[str, VideoFile | PaimonVideoError]:
    distinct = list(dict.fromkeys(paths))
    if ray:
        found = Spread(ray, progress)(_try_check, list(map(os.path.abspath, distinct)), "Checking")
    else:
        found = in_threads_if_slow(_try_check, distinct, progress and "Checking")
    return dict(zip(distinct, found, strict=True))


def _try_check(path: str) -> VideoFile | PaimonVideoError:
    try:
        return check_video(path)
    except PaimonVideoError as error:
        return error


def checked_episode(
    name: str, cameras: Mapping[str, VideoFile], rows: Any, first_frame: int | None
) -> CheckedEpisode:
    """Match rows to frames, and add `timestamp` unless the rows have one."""
    first = 0 if first_frame is None else checks.integer(first_frame, "first_frame", 0)
    table = to_table({} if rows is None else rows, name)
    shortest = min(map(len, cameras.values()))
    has_rows = table.num_columns > 0
    count = table.num_rows if has_rows else shortest - first
    if count <= 0:
        raise DataError(f"{name} has no rows: it begins at frame {first} of {shortest}.")
    for column, file in cameras.items():
        left = len(file) - first
        if left == count or (left > count and first_frame is not None):
            continue
        other = f"there are {count} rows" if has_rows else f"another camera has {count}"
        hint = " To leave the last frames out, pass Episode(first_frame=0)." * (left > count)
        raise DataError(
            f"In {name}, the video of {column!r} has {max(left, 0)} frames"
            f"{f' from frame {first} on' if first else ''}, but {other}.{hint}"
        )
    table = without_keys(table, name)
    if clashes := {*cameras} & {*table.column_names, "timestamp", EPISODE, FRAME}:
        raise ArgumentError(f"In {name}, {sorted(clashes)} cannot also name a video column.")
    if "timestamp" not in table.column_names:
        seconds = next(iter(cameras.values())).seconds[first : first + count]
        columns = dict(zip(table.column_names, table.columns, strict=True))
        table = pa.table({"timestamp": np.subtract(seconds, seconds[0]), **columns})
    return CheckedEpisode(name, table, cameras, first)
