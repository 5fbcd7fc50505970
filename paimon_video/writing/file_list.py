"""Import labelled clips: DALI's file list, or a folder with a subfolder for each class."""

import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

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
from paimon_video.table.location import Location, Options
from paimon_video.table.selection import ORDER_KEY
from paimon_video.writing.files import VideoFile
from paimon_video.writing.fitting import CheckedEpisode, Episodes
from paimon_video.writing.folders import read_folder
from paimon_video.writing.list_parser import Entry, read_list
from paimon_video.writing.videos import PathLike, check_videos, checked_episode
from paimon_video.writing.writer import Destination

_ROUNDING = 0.0006  # Seconds. Matroska rounds its timestamps to milliseconds.


def import_file_list(
    path: PathLike,
    location: Location,
    *,
    bounds: Literal["seconds", "frames"] = "seconds",
    skip_bad: bool = False,
    options: Options = None,
    progress: bool = True,
) -> MultimodalTable:
    """Add an episode, with a `label`, for each line of a list or each video of a folder.

    Args:
        path: a text file of `path label [start [end]]`, or a folder. A folder's subfolders are
            labelled from 0 in sorted order.
        bounds: the unit of `start` and `end`. The end is not included, and 0 or none means the
            video's end. Negative values count from there.
        skip_bad: leave bad lines and videos out, with a warning for each.
    """
    checks.one_of(bounds, "bounds", ("seconds", "frames"))
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"A file list is given by its path, not {type(path).__name__}.")
    destination, path = Destination(location, options), Path(path)
    entries = read_folder(path, labelled=True)[0] if path.is_dir() else list(read_list(path))
    if not entries:
        raise DataError(f"{path} lists no videos. A folder needs a subfolder for each class.")
    return import_entries(entries, destination, bounds, progress, skip_bad)


def import_entries(
    entries: Sequence[Entry],
    destination: Destination,
    bounds: str,
    progress: bool,
    skip_bad: bool,
    labels: Mapping[str, pa.Table] | None = None,
) -> MultimodalTable:
    files = check_videos((entry.path for entry in entries), progress)

    def episode(entry: Entry) -> CheckedEpisode:
        file = files[entry.path]
        assert isinstance(file, VideoFile)
        frames = _frames(entry, file, bounds)
        given = {"path": entry.path} | ({} if entry.label is None else {"label": entry.label})
        columns = {name: pa.repeat(value, len(frames)) for name, value in given.items()}
        columns |= {} if labels is None else _labels(entry, labels, frames, columns)
        return checked_episode(entry.origin or entry.path, {"video": file}, columns, frames.start)

    good, problems = [], []
    for entry in entries:
        if isinstance(file := files[entry.path], PaimonVideoError):
            problems.append((entry.origin and f"{entry.origin}: ", file))
            continue
        try:
            episode(entry)
            good.append(entry)
        except DataError as error:
            problems.append(("", error))
    settle(problems, len(entries), "videos", skip_bad)
    return destination.append(Episodes(episode, good), progress)


def _labels(
    entry: Entry, labels: Mapping[str, pa.Table], frames: range, taken: Collection[str]
) -> dict[str, pa.Array]:
    if (rows := labels.get(entry.path)) is None:
        raise DataError(f"The labels have no row for {entry.path}.")
    if "timestamp" in rows.column_names and ORDER_KEY not in rows.column_names:
        taken = [*taken, "timestamp"]
    if clashes := sorted(set(rows.column_names).intersection(taken)):
        raise ArgumentError(f"The import fills the columns {clashes}. Rename them in the labels.")
    places = [0] * len(frames)
    if ORDER_KEY in rows.column_names:
        numbered = {frame: place for place, frame in enumerate(rows[ORDER_KEY].to_pylist())}
        missing = [frame for frame in frames if frame not in numbered]
        extra = not (entry.start or entry.end) and len(numbered) > len(frames)
        if missing or extra or len(numbered) < len(rows):
            raise DataError(
                f"The labels of {entry.path} need one row for each {ORDER_KEY} from "
                f"{frames[0]} to {frames[-1]}, and have {len(rows)} rows."
            )
        places, rows = [numbered[frame] for frame in frames], rows.drop_columns(ORDER_KEY)
    return dict(zip(rows.column_names, rows.take(places).columns, strict=True))


def _frames(entry: Entry, file: VideoFile, unit: str) -> range:
    if unit == "frames":
        times, slack = np.arange(len(file), dtype=np.float64), 0.0
        if entry.start % 1 or entry.end % 1:
            raise DataError(
                f"{entry.origin}: with bounds='frames', start and end are whole numbers."
            )
    else:
        times = file.seconds
        times = times - times[0]
        slack = times[-1] / max(len(file) - 1, 1)  # Durations in lists are often rounded up.
    length = len(file) if unit == "frames" else times[-1] + slack
    start = entry.start + length * (entry.start < 0)
    end = entry.end + length * (entry.end <= 0)
    first, stop = np.searchsorted(times, [start - _ROUNDING, end - _ROUNDING]).tolist()
    stop = stop if entry.end else len(file)
    if start < -slack or end > length + slack or first >= stop:
        raise DataError(
            f"{entry.origin}: from {entry.start:g} to {entry.end:g} is no stretch of {entry.path}, "
            f"which is {length:g} {unit} long. bounds= sets the unit: 'seconds' or 'frames'."
        )
    return range(first, stop)
