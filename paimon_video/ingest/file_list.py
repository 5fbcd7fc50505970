"""Import labelled clips: DALI's file list, or a folder with a subfolder for each class."""

import logging
import os
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from pypaimon.multimodal.table import MultimodalTable

from paimon_video import checks
from paimon_video.errors import ArgumentTypeError, DataError
from paimon_video.ingest.files import VideoFile
from paimon_video.ingest.list_parser import Entry, read_list
from paimon_video.ingest.videos import PathLike, check_videos, checked_episode
from paimon_video.ingest.writer import Destination
from paimon_video.table.location import Location, Options

_VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".3gp"),
    *(".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".ogv", ".mxf", ".y4m", ".ivf"),
}
_ROUNDING = 0.0006  # Seconds. Matroska rounds its timestamps to milliseconds.

logger = logging.getLogger("paimon_video")


def import_file_list(
    path: PathLike,
    location: Location,
    *,
    bounds: Literal["seconds", "frames"] = "seconds",
    options: Options = None,
    progress: bool = True,
) -> MultimodalTable:
    """Add an episode, with a `label`, for each line of a list or each video of a folder.

    Args:
        path: a text file of `path label [start [end]]`, or a folder. A folder's subfolders are
            labelled from 0 in sorted order.
        bounds: the unit of `start` and `end`. The end is not included, and 0 or none means the
            video's end. Negative values count from there.
    """
    checks.one_of(bounds, "bounds", ("seconds", "frames"))
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"A file list is given by its path, not {type(path).__name__}.")
    destination, path = Destination(location, options), Path(path)
    entries = _read_folder(path) if path.is_dir() else list(read_list(path))
    if not entries:
        raise DataError(f"{path} lists no videos. A folder needs a subfolder for each class.")
    origins = {entry.path: f"{entry.origin}: " for entry in reversed(entries)}
    files = check_videos((entry.path for entry in entries), progress, origins)
    episodes = []
    for entry in entries:
        frames = _frames(entry, files[entry.path], bounds)
        rows = {"path": entry.path, "label": entry.label}
        columns = {name: pa.repeat(value, len(frames)) for name, value in rows.items()}
        episodes.append(
            checked_episode(entry.origin, {"video": files[entry.path]}, columns, frames.start)
        )
    return destination.append(episodes, progress)


def _read_folder(root: Path) -> list[Entry]:
    def visible(folder: Path) -> list[Path]:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))

    def files(folder: Path) -> list[Path]:
        return [
            file for path in visible(folder) for file in (files(path) if path.is_dir() else [path])
        ]

    entries, passed_over = [], [path for path in visible(root) if not path.is_dir()]
    for label, folder in enumerate(path for path in visible(root) if path.is_dir()):
        for path in files(folder):
            if path.suffix.lower() in _VIDEO_SUFFIXES:
                entries.append(Entry(f"class {folder.name!r}", os.path.abspath(path), label))
            else:
                passed_over.append(path)
    if passed_over:
        logger.warning(
            "Passed over %d files that are no videos or are in no class, such as %s.",
            *(len(passed_over), passed_over[0]),
        )
    return entries


def _frames(entry: Entry, file: VideoFile, unit: str) -> range:
    if unit == "frames":
        times, slack = np.arange(len(file), dtype=np.float64), 0.0
        if entry.start % 1 or entry.end % 1:
            raise DataError(
                f"{entry.origin}: with bounds='frames', start and end are whole numbers."
            )
    else:
        times = file.seconds - file.seconds[0]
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
