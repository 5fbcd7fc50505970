"""Files of episodes or frames: what `episodes` writes, and what `label` reads back."""

import csv
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.errors import ArgumentError, DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.scratch import scratch_folder
from paimon_video.writing.labels import formats, numbers, sheets
from paimon_video.writing.text import read_text

# A spreadsheet would run such a cell as a formula. A ' before it makes it text.
_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise ArgumentError(f"Episodes go to a .csv or a .parquet file, not {path.name}.")


def write_rows(rows: pa.Table, path: Path) -> None:
    with storage_errors(f"Cannot write {path}"), scratch_folder(path.parent) as scratch:
        unfinished = scratch / path.name
        if path.suffix.lower() == ".parquet":
            pq.write_table(rows, unfinished)
        else:
            _write_csv(rows, unfinished)
        unfinished.replace(path)


def _write_csv(rows: pa.Table, path: Path) -> None:
    values = zip(*(column.to_pylist() for column in rows.columns), strict=True)
    lines = [[_escaped(as_cell(value)) for value in line] for line in (rows.column_names, *values)]
    # Excel needs a byte order mark to read UTF-8, and plain ASCII needs none.
    is_ascii = all(str(cell).isascii() for line in lines for cell in line)
    with path.open("w", newline="", encoding="ascii" if is_ascii else "utf-8-sig") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(lines)


def as_cell(value: Any) -> Any:
    """Return a number, a text or None."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, int | float | None) else str(value)


def _escaped(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unescaped(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def read_rows(
    path: Path,
    key: str,
    decimal: str | None,
    encoding: str | None,
    as_text: Collection[str],
    text_columns: Collection[str],
) -> pa.Table:
    """Read a file that has the column `key`. The table's `text_columns` stay text."""
    if formats.is_parquet(path):
        return formats.parquet_rows(path)
    text = read_text(path, encoding)
    if formats.is_json(text):
        return formats.json_rows(text, path)
    sheet = _sheet(text, path, key)
    (_, header), *body = sheet.rows
    for line, cells in body:
        if not cells[sheet.key]:
            raise DataError(f"{path}, line {line} has no {key}.")
        if any(
            len(cell.split("\n", 1)[-1].split(sheet.delimiter)) >= len(header)
            for cell in cells
            if "\n" in cell
        ):
            raise DataError(f"{path}, line {line}: a quote before this line is not closed.")
    as_text = [*as_text, *(name for name in header if name in text_columns)]
    columns = sheets.typed_columns(sheet, str(path), decimal, as_text)
    return pa.table({key: numbers.as_text([cells[sheet.key] for _, cells in body]), **columns})


def _sheet(text: str, path: Path, key: str) -> sheets.Sheet:
    """The column names are the first row that has `key` as a cell, with some delimiter."""
    for delimiter in sheets.DELIMITERS:
        rows = sheets.rows_of(text, delimiter)
        first = next((n for n, (_, cells) in enumerate(rows) if key in cells), None)
        if first is not None:
            header, *body = sheets.padded(rows[first:])
            kept = [header, *(row for row in body if row[1] != header[1])]
            kept = [(line, list(map(_unescaped, cells))) for line, cells in kept]
            return sheets.Sheet(kept, delimiter, header[1].index(key))
    raise DataError(f"{path} needs a row of column names, with {key} and what is to be set.")


def without_unchanged(rows: pa.Table, episodes: pa.Table, key: str) -> pa.Table:
    """Take out what only repeats `episodes`, so that its file can be edited and handed back.

    An episode's `task` there is its first row's, which must not replace those of its other rows.
    """
    by_key = {str(row[key]): row for row in episodes.to_pylist()}
    known = [by_key.get(str(own)) for own in rows[key].to_pylist()]
    for name in [name for name in rows.column_names if name in episodes.column_names]:
        values = rows[name].to_pylist()
        is_same = [old and _is_same(new, old[name]) for new, old in zip(values, known, strict=True)]
        if name != key and True in is_same and False not in is_same:
            rows = rows.drop_columns(name)
        elif name == "task" and pa.types.is_string(rows[name].type):
            texts = [None if same else text for text, same in zip(values, is_same, strict=True)]
            rows = rows.set_column(
                rows.column_names.index(name), name, pa.array(texts, pa.string())
            )
    return rows


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(old, float) and isinstance(new, int | float | None):  # A spreadsheet rounds.
        new = math.nan if new is None else new
        return math.isclose(new, old, rel_tol=1e-8) or (math.isnan(new) and math.isnan(old))
    new, old = ("" if value is None else str(as_cell(value)).strip() for value in (new, old))
    return bool(new == old)
