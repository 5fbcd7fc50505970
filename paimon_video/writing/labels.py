"""A CSV or Parquet file of labels, matched to videos by their names."""

import csv
import io
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.errors import DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.table.selection import ORDER_KEY
from paimon_video.writing import numbers
from paimon_video.writing.folders import is_video_name
from paimon_video.writing.list_parser import decoded_text
from paimon_video.writing.rows import to_table

_KEY_NAMES = {"path", "file", "filename", "file_name", "file name", "video", "clip", "name"}

Row = tuple[int, list[str]]  # Its line, and its cells.

logger = logging.getLogger("paimon_video")


class _Names:
    """Finds videos by the end of their path, with or without the extension."""

    def __init__(self, videos: Iterable[str]) -> None:
        self._videos: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
        for video in videos:
            parts = self._parts(str(Path(video).absolute()))
            for start in range(len(parts)):
                self._videos[parts[start:]].add(video)
                self._videos[*parts[start:-1], PurePosixPath(parts[-1]).stem].add(video)

    @staticmethod
    def _parts(path: str) -> tuple[str, ...]:
        text = unicodedata.normalize("NFC", path.replace("\\", "/")).casefold()
        return tuple(part for part in text.split("/") if part not in ("", ".", ".."))

    def find(self, cell: str) -> set[str]:
        parts = self._parts(cell)
        is_absolute = (
            cell.startswith(("/", "\\")) or ":" in cell[:6]
        )  # On another machine, perhaps.
        ends = (parts[start:] for start in range(len(parts) if is_absolute else 1))
        return next((self._videos[end] for end in ends if end in self._videos), set())


def read_labels(
    path: Path, videos: Iterable[str], decimal: str | None = None
) -> dict[str, pa.Table]:
    """Return each video's row, or its row for each frame if there is a `frame_index` column."""
    names = _Names(videos)
    with storage_errors(f"Cannot read the labels {path}"):
        data = path.read_bytes()
    if data.startswith(b"PK\3\4"):
        raise DataError(f"{path} is a workbook. Save it as CSV.")
    read = _from_parquet if data.startswith(b"PAR1") else _from_csv
    keys, origins, table = read(data, str(path), names, decimal)
    rows: defaultdict[str, list[int]] = defaultdict(list)
    for number, (key, origin) in enumerate(zip(keys, origins, strict=True)):
        video, *others = sorted(names.find(key))
        if others:
            raise DataError(f"{origin}: {key} names both {video} and {others[0]}. Add its folder.")
        if rows[video] and ORDER_KEY not in table.column_names:
            raise DataError(
                f"{origin}: {key} has a row already. For a row a frame, add the column {ORDER_KEY}."
            )
        rows[video].append(number)
    return {video: table.take(found) for video, found in rows.items()}


def _key_column(rows: Sequence[Sequence[str]], names: _Names) -> tuple[int, int]:
    """Return how many videos the best column names, and that column."""
    found: defaultdict[int, dict[int, set[str]]] = defaultdict(dict)  # By column and row.
    for number, row in enumerate(rows):
        for column, cell in enumerate(row):
            if videos := names.find(cell):
                found[column][number] = videos

    def rank(column: int) -> tuple[bool, int, bool]:
        is_titled = any(row[column].lower() in _KEY_NAMES for row in rows[:20] if column < len(row))
        has_extensions = any(is_video_name(rows[number][column]) for number in found[column])
        return has_extensions, len(set().union(*found[column].values())), is_titled

    if not found:
        return 0, 0
    best, *others = sorted(found, key=rank, reverse=True)
    # Row numbers and ids match videos named 1, 2, 3 as well as their real names do.
    for other in others:
        if rank(other) == rank(best) and found[other] != found[best]:
            raise DataError(
                f"Columns {best + 1} and {other + 1} of the labels could both name the videos. "
                "Call the right one `file`, or give its values their extensions."
            )
    return rank(best)[1], best


def _no_match(where: str) -> DataError:
    return DataError(
        f"No column of {where} names any of the videos. It needs one with their files."
    )


def _warn_of(unmatched: Sequence[str], where: str) -> None:
    if unmatched:
        logger.warning(
            "%d rows of %s name no video, such as %r.", len(unmatched), where, unmatched[0]
        )


def _from_parquet(
    data: bytes, where: str, names: _Names, decimal: str | None
) -> tuple[list[str], list[str], pa.Table]:
    try:
        table = pq.read_table(pa.BufferReader(data))
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{where} is damaged: {error}") from error
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    cells = [[str(value) for value in row.values()] for row in table.select(plain).to_pylist()]
    count, key = _key_column([plain, *cells], names)
    if not count:
        raise _no_match(where)
    _warn_of([row[key] for row in cells if not names.find(row[key])], where)
    kept = [number for number, row in enumerate(cells) if names.find(row[key])]
    others = [
        n for n in table.column_names if n != plain[key] and not n.startswith("__index_level")
    ]
    origins = [f"{where}, row {number + 1}" for number in kept]
    return [cells[n][key] for n in kept], origins, to_table(table.select(others).take(kept), where)


def _rows(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [cell.strip().lstrip("\ufeff") for cell in row]) for row in reader
        ]
    except csv.Error:
        return []
    return [row for row in rows if any(row[1])]


def _from_csv(
    data: bytes, where: str, names: _Names, decimal: str | None
) -> tuple[list[str], list[str], pa.Table]:
    text = decoded_text(data)
    readings = {delimiter: _rows(text, delimiter) for delimiter in ",;\t|"}
    scores = {d: _key_column([cells for _, cells in rows], names) for d, rows in readings.items()}
    delimiter = max(scores, key=lambda each: scores[each][0])
    if not scores[delimiter][0]:
        raise _no_match(where)
    key, width = scores[delimiter][1], max(len(cells) for _, cells in readings[delimiter])
    rows = [(line, cells + [""] * (width - len(cells))) for line, cells in readings[delimiter]]
    first = next(number for number, (_, cells) in enumerate(rows) if names.find(cells[key]))
    at = _header(rows[:first], key, is_video_name(rows[first][1][key]))
    if at is None:
        raise DataError(f"{where} needs a row of column names above line {rows[first][0]}.")
    header, body = rows[at][1], [row for row in rows[at + 1 :] if row[1] != rows[at][1]]
    _warn_of([cells[key] for _, cells in body if not names.find(cells[key])], where)
    for line, cells in body:  # An open quote swallows the lines after it.
        swallowed = (later.split(delimiter) for cell in cells for later in cell.split("\n")[1:])
        if any(len(parts) > key and names.find(parts[key]) for parts in swallowed):
            raise DataError(f"{where}, line {line}: a quote before this line is not closed.")
    body = [(line, cells) for line, cells in body if names.find(cells[key])]
    origins = [f"{where}, line {line}" for line, _ in body]
    others = {n: [cells[n] for _, cells in body] for n in range(width) if n != key}
    usual = "," if delimiter == ";" else "."
    proven = numbers.decimal_mark(cell for cells in others.values() for cell in cells)
    mark = decimal or (usual if proven == usual else None)  # "1,2" in another column may be a list.
    columns = {}
    for number, cells in others.items():
        name = header[number]
        if not name and (not any(cells) or (number == 0 and all(map(str.isdigit, cells)))):
            continue  # Empty, or the row numbers that pandas and R write.
        if not name:
            first_used = next(origin for origin, cell in zip(origins, cells, strict=True) if cell)
            raise DataError(
                f"{first_used}: column {number + 1} has no name. Name it, or quote the values "
                f"that hold {delimiter!r}."
            )
        if name in columns:
            raise DataError(f"{where}, line {rows[at][0]}: two columns are named {name!r}.")
        columns[name] = numbers.typed(cells, origins, mark, usual)
    if not columns:
        raise DataError(f"{where} has no column besides the videos' names.")
    return [cells[key] for _, cells in body], origins, pa.table(columns)


def _header(above: Sequence[Row], key: int, has_extensions: bool) -> int | None:
    """Tell the column names from titles before them, and from rows of other videos after them."""
    possible = [
        n for n, (_, cells) in enumerate(above) if cells[key] and not is_video_name(cells[key])
    ]
    filled = {n: sum(map(bool, above[n][1])) for n in possible}
    wide = [n for n in possible if filled[n] > 1 and filled[n] >= max(filled.values()) - 1]
    wide = [n for n in wide if not any(map(numbers.is_number, above[n][1]))] or wide
    titled = [n for n in wide if above[n][1][key].lower() in _KEY_NAMES]
    found = titled or wide or possible
    return (found[-1] if titled or has_extensions else found[0]) if found else None
