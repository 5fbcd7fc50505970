"""A file of labels, matched to videos by their names."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import pyarrow as pa

from paimon_video.errors import DataError
from paimon_video.table.selection import ORDER_KEY
from paimon_video.wording import counted
from paimon_video.writing.labels import formats
from paimon_video.writing.labels.names import Names, cut_from, no_match
from paimon_video.writing.labels.segments import LabelledSegments, time_columns
from paimon_video.writing.labels.sheets import Matched, read_sheet, sheet_of
from paimon_video.writing.text import read_text

logger = logging.getLogger("paimon_video")


class Labels(dict[str, pa.Table]):
    """Each video's row, or its row for each frame if there is a `frame_index` column."""

    is_split = False  # Such a file lists a part of a dataset, so other videos are to be left out.
    segments: LabelledSegments | None = None


def read_labels(
    path: Path,
    videos: Iterable[str],
    decimal: str | None = None,
    encoding: str | None = None,
    as_text: Collection[str] = (),
) -> Labels:
    labels, names = Labels(), Names(videos)
    matched, labels.is_split = _read(path, names, decimal, encoding, as_text)
    if matched.unmatched:
        logger.warning(
            "No video matches %s of %s, such as %r.",
            *(counted(len(matched.unmatched), "row"), path, matched.unmatched[0]),
        )
    table = pa.table(matched.values)
    is_by_frame = ORDER_KEY in table.column_names
    times = None if is_by_frame else time_columns(table.column_names)
    starts = table[times[0]].to_pylist() if times else [None] * len(matched.keys)
    found = list(map(_video_of, matched.keys, matched.origins, starts, [names] * len(starts)))
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for number, video in enumerate(found):
        if rows[video] and not is_by_frame and not times:
            raise DataError(
                f"{matched.origins[number]}: {matched.keys[number]} has a row already. For a row "
                f"a frame, add the column {ORDER_KEY}. For a row a segment, add start and end."
            )
        rows[video].append(number)
    has_several = len(rows) < len(found) and not is_by_frame
    if times and (has_several or all(cut_from(video) is None for video in rows)):
        labels.segments = LabelledSegments(found, matched.origins, table, times, has_several)
        labels.is_split |= has_several
    for video, own in rows.items():
        labels[video] = pa.table({}) if has_several or not matched.values else table.take(own)
    return labels


def _read(
    path: Path, names: Names, decimal: str | None, encoding: str | None, as_text: Collection[str]
) -> tuple[Matched, bool]:
    if formats.is_parquet(path):
        return formats.match_table(formats.parquet_rows(path), str(path), names), False
    text = read_text(path, encoding)
    if formats.is_json(text):
        return formats.match_table(formats.json_rows(text, path), str(path), names), True
    if listed := formats.read_paths(text, path, names, encoding):
        return listed, True
    if (sheet := sheet_of(text, names)) is None:
        raise no_match(str(path))
    return read_sheet(sheet, str(path), names, decimal, as_text), False


def _video_of(key: str, origin: str, start: object, names: Names) -> str:
    found = sorted(names.find(key))
    if len(found) > 1:  # Several clips of one video.
        found = [
            video for video in found if start is not None and cut_from(video) == start
        ] or found
    if len(found) > 1:
        raise DataError(f"{origin}: {key} names both {found[0]} and {found[1]}. Add its folder.")
    return found[0]
