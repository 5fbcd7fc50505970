"""Label files other than CSV: Parquet, JSON, and lists of paths such as UCF101's."""

import json
import re
from pathlib import Path, PurePosixPath

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.errors import DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.writing.folders import is_video_name
from paimon_video.writing.labels.names import Names, no_match
from paimon_video.writing.labels.sheets import Matched
from paimon_video.writing.list_parser import lines_of
from paimon_video.writing.rows import to_table
from paimon_video.writing.text import read_text

_LISTED = re.compile(r"(?P<path>[^,;\t|]+?)( +(?P<label>[+-]?[0-9]{1,18}))?")
_CLASSES = "classInd.txt"  # UCF101's: a number and a folder's name in each line.


def is_parquet(path: Path) -> bool:
    with storage_errors(f"Cannot read the labels {path}"), path.open("rb") as file:
        head = file.read(4)
    if head == b"PK\3\4":
        raise DataError(f"{path} is a workbook. Save it as CSV.")
    return head == b"PAR1"


def parquet_rows(path: Path) -> pa.Table:
    try:
        rows = pq.read_table(path)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} is damaged: {error}") from error
    return rows.select([name for name in rows.column_names if not name.startswith("__index_level")])


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*[{\]]|\{\s*")', text) is not None


def json_rows(text: str, path: Path) -> pa.Table:
    """Take a list of objects, or an object in each line."""
    try:
        is_lines = path.suffix.lower() in (".jsonl", ".ndjson")
        rows = [json.loads(line) for _, line in lines_of(text)] if is_lines else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is no JSON: {error}.") from None
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise DataError(f"The JSON in {path} must be a list with an object for each row of labels.")
    return to_table(rows, str(path))


def match_table(table: pa.Table, where: str, names: Names) -> Matched:
    plain = [field.name for field in table.schema if not pa.types.is_nested(field.type)]
    cells = [[str(value) for value in row.values()] for row in table.select(plain).to_pylist()]
    count, key = names.key_column([plain, *cells])
    if not count:
        raise no_match(where)
    kept = [number for number, row in enumerate(cells) if names.find(row[key])]
    others = [name for name in table.column_names if name != plain[key]]
    values = to_table(table.take(kept).select(others), where)
    return Matched(
        [cells[number][key] for number in kept],
        [f"{where}, row {number + 1}" for number in kept],
        dict(zip(values.column_names, values.columns, strict=True)),
        [row[key] for row in cells if not names.find(row[key])],
    )


def read_paths(text: str, path: Path, names: Names, encoding: str | None) -> Matched | None:
    """Take lines of `path [label]`. Return None if it is no such list."""
    lines = {number: _LISTED.fullmatch(line) for number, line in lines_of(text)}
    found = {n: match for n, match in lines.items() if match and is_video_name(match["path"])}
    if not found or len(found) < len(lines):
        return None
    kept = {number: match for number, match in found.items() if names.find(match["path"])}
    if not kept:
        raise no_match(str(path))
    origins = [f"{path}, line {number}" for number in kept]
    labels = [int(match["label"]) if match["label"] else None for match in kept.values()]
    if None in labels and path.with_name(_CLASSES).is_file():
        listed = lines_of(read_text(path.with_name(_CLASSES), encoding))
        pairs = (line.partition(" ")[::2] for _, line in listed)
        classes = {name: int(number) for number, name in pairs if number.isdecimal()}
        folders = (PurePosixPath(match["path"]).parent.name for match in kept.values())
        labels = [classes.get(f) if n is None else n for n, f in zip(labels, folders, strict=True)]
    if None in labels and any(label is not None for label in labels):
        raise DataError(f"{origins[labels.index(None)]} has no label, unlike other lines.")
    values = {} if None in labels else {"label": pa.array(labels, pa.int64())}
    unmatched = [match["path"] for number, match in found.items() if number not in kept]
    return Matched([match["path"] for match in kept.values()], origins, values, unmatched)
