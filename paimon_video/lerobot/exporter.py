"""Write whole episodes of a table as a LeRobot v3.0 dataset."""

import logging
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from paimon_video import checks
from paimon_video.errors import ArgumentError, DataError, report
from paimon_video.lerobot import companions, metadata
from paimon_video.lerobot.dataset_writer import DatasetWriter
from paimon_video.lerobot.features import BOOKKEEPING
from paimon_video.lerobot.hints import is_image_feature, select_features
from paimon_video.lerobot.inferred import infer_feature, infer_fps, warn_of_new_times
from paimon_video.lerobot.meta import Meta
from paimon_video.loading.reader import RowReader
from paimon_video.options import Decode
from paimon_video.runtime.progress import with_progress
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.paths import absolute, is_uri
from paimon_video.storage.scratch import scratch_folder
from paimon_video.table.index import FrameIndex
from paimon_video.table.location import Location, Options
from paimon_video.table.query import Query, Source
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY
from paimon_video.table.snapshot import PinnedScan

logger = logging.getLogger("paimon_video")


def export_lerobot(
    source: Source,
    root: Location,
    *,
    fps: float | None = None,
    task: str | None = None,
    options: Options = None,
    progress: bool = True,
) -> Path:
    """Write the episodes that `source` selects to the new folder `root`, and return it.

    Episodes, frames and tasks are numbered from 0, and statistics are computed afresh. No video
    is re-encoded. The folder appears whole or not at all.

    Args:
        fps: for a table that is not from LeRobot. By default that of its timestamps or videos.
        task: the task's text, for such a table if it has no `task` column.
    """
    if is_uri(place := absolute(os.fspath(root))):
        raise ArgumentError(f"An export goes to a local folder, not {root}.")
    target = Path(place)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ArgumentError(f"{root} exists already. Export to a new or empty folder.")
    query = Query.of(source, options)
    reader = _read(query)
    index, base = reader.index, None
    if metadata.is_lerobot_table(query.table):
        if fps is not None or task is not None:
            raise ArgumentError(f"{query.name} has its own fps and tasks; drop fps= and task=.")
        base = companions.read_meta(metadata.Companions(query.table, index.snapshot))
    elif task is None and "task" not in index.selection.columns:
        raise ArgumentError(f"LeRobot needs a task. Pass task=, or give {query.name} that column.")
    if fps is not None and checks.finite(fps, "fps") <= 0:
        raise ArgumentError(f"fps must be positive, not {fps!r}.")
    is_everything = _check_whole(index, base)
    fps = base.info["fps"] if base else fps or infer_fps(reader)
    warn_of_new_times(index, fps)
    reader.warn_of_lost_sound("The export")
    known = base.info["features"] if base else {}
    features = {
        name: known.get(name) or infer_feature(reader, name, fps)
        for name in index.selection.columns
        if name != "task" and (name in known or name not in BOOKKEEPING)
    }
    for name, dtype in BOOKKEEPING.items():
        features.setdefault(name, {"dtype": dtype, "shape": [1], "names": None})
    if not reader.decodes:
        logger.warning(
            "No video or image column of %s is selected, so none is exported.", query.name
        )
    info = {**(base.info if base else {"robot_type": None}), "fps": fps, "features": features}

    with storage_errors(f"Cannot write {root}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(target.parent) as scratch:
            folder = scratch / target.name  # Made with the usual permissions.
            writer = DatasetWriter(reader, folder, info, base, task, is_everything)
            episodes = range(len(index.sequences.lengths))
            for episode in with_progress(episodes, progress and "Exporting"):
                writer.add(episode)
            writer.finish()
            folder.rename(target)
    return target


def _read(query: Query) -> RowReader:
    selected = {*(query.projection or query.columns), *BOOKKEEPING}
    columns = [name for name in query.columns if name in selected]
    is_foreign_blob = {
        name
        for name in columns
        if query.schema.field(name).type == "large_binary"
        and not metadata.feature_of(query.table, name)
    }
    decode = {n: Decode() for n in columns if is_image_feature(query, n) or n in is_foreign_blob}
    selection = select_features(query, columns, GROUP_KEY, ORDER_KEY, decode, None, keys=True)
    return RowReader(selection, "split")


def _check_whole(index: FrameIndex, base: Meta | None) -> bool:
    """Refuse parts of episodes. Return whether every episode is selected."""
    sequences, query = index.sequences, index.selection.query
    if base is not None:
        listed = base.episodes.select(["episode_index", "length"]).to_pydict()
        whole = dict(zip(listed["episode_index"], listed["length"], strict=True))
    else:
        everything = replace(query, predicate=None, limit=None)
        whole = PinnedScan(everything, [GROUP_KEY]).counts()
    keys, selected = sequences.keys.to_pylist(), Counter[object]()
    for key, length in zip(keys, sequences.lengths.tolist(), strict=True):
        selected[key] += length
    runs = Counter(keys)
    problems = [
        (f"episode {key!r}: ", DataError(f"{count} of its {whole.get(key, 0)} rows are selected"))
        for key, count in selected.items()
        if count != whole.get(key)
    ] or [(f"episode {key!r}: ", DataError("it has a gap")) for key in runs if runs[key] > 1]
    if problems:
        raise report(problems, f"Only whole episodes of {index.name} can be exported.")
    return len(selected) == len(whole)
