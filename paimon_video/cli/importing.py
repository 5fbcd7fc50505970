"""Tell what kind of thing the user wants imported, and import it."""

import logging
import os
from pathlib import Path
from typing import Any

from paimon_video.errors import ArgumentError, DataError
from paimon_video.lerobot.fetch import is_remote
from paimon_video.lerobot.metadata import Companions, is_lerobot_table
from paimon_video.table.location import Options, find_table, resolve
from paimon_video.writing.commit import latest_snapshot
from paimon_video.writing.file_list import import_entries
from paimon_video.writing.folders import class_folders, has_classes, is_video_name, read_folder
from paimon_video.writing.labels import read_labels
from paimon_video.writing.list_parser import Entry, is_text, read_list
from paimon_video.writing.writer import Destination

logger = logging.getLogger("paimon_video")


def run(
    sources: list[str],
    location: str,
    options: Options,
    labels: Path | None,
    decimal: str | None,
    bounds: str,
    skip_bad: bool,
    lerobot: dict[str, Any],
) -> dict[str, Any]:
    before = find_table(*resolve(location, options))
    was_empty = before is None or latest_snapshot(before) is None
    others, classes = list[Path](), list[str]()
    if any(map(_is_lerobot, sources)):
        from paimon_video.lerobot.importer import import_lerobot

        if labels or len(sources) > 1:
            raise ArgumentError("Import a LeRobot dataset without other sources and --labels.")
        had = (
            _listed(before)
            if before and not was_empty and is_lerobot_table(before.raw_table)
            else (0, 0)
        )
        table = import_lerobot(sources[0], location, options=options, skip_bad=skip_bad, **lerobot)
        episodes, frames = (now - then for now, then in zip(_listed(table), had, strict=True))
    else:
        if flags := [f"--{name.replace('_', '-')}" for name, value in lerobot.items() if value]:
            raise ArgumentError(f"{flags[0]} is only for a LeRobot dataset.")
        entries: list[Entry] = []
        for path in map(Path, sources):
            if path.is_dir():
                for info in path.glob("*/meta/info.json"):
                    raise ArgumentError(f"{info.parents[1]} is a LeRobot dataset. Import it alone.")
                is_labelled = len(sources) == 1 and not labels and has_classes(path)
                found, rest = read_folder(path, is_labelled)
                classes = [folder.name for folder in class_folders(path)] * is_labelled
                entries, others = entries + found, others + rest
            elif not is_video_name(path.name) and is_text(path):
                entries += read_list(path)
            else:
                entries.append(Entry("", str(path), None))
        if not entries:
            raise DataError(f"There are no videos in {', '.join(sources)}.")
        rows = read_labels(labels, [entry.path for entry in entries], decimal) if labels else None
        destination = Destination(location, options)
        table = import_entries(entries, destination, bounds, True, skip_bad, rows)
        episodes, frames = destination.episodes_added, destination.rows_added
    if classes and not was_empty:
        logger.warning(
            "The labels count this folder's classes from 0, whatever %s had.", table.name
        )
    return {
        "table": table.name,
        "episodes": episodes,
        "frames": frames,
        "columns": {
            field.name: str(field.type).split(" NOT")[0] for field in table.raw_table.fields
        },
        "classes": classes,
        "passed_over": list(map(str, others)),
    }


def _is_lerobot(source: str) -> bool:
    is_local_name = is_video_name(source) or os.path.isdir(source.partition("/")[0])
    path = source.removeprefix("file://")
    return os.path.exists(f"{path}/meta/info.json") or (is_remote(source) and not is_local_name)


def _listed(table: Any) -> tuple[int, int]:
    """Return how many episodes and frames a LeRobot table has ever been given."""
    info = Companions(table.raw_table).info
    return info["total_episodes"], info["total_frames"]
