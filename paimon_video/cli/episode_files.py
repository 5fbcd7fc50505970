"""Files of episodes or frames: what `episodes` writes, and what `label` reads back."""

import csv
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.errors import ArgumentError, DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.scratch import scratch_folder
from paimon_video.writing.labels import formats, sheets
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
    schema: pa.Schema,
) -> pa.Table:
    """Read a file that has the column `key`. What is text in the table's `schema` stays text."""
    if formats.is_parquet(path):
        return formats.parquet_rows(path)
    text = read_text(path, encoding)
    if formats.is_json(text):
        return formats.json_rows(text, path)
    sheet = _sheet(text, path, key, schema.names)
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
    texts = {"task", *(field.name for field in schema if pa.types.is_string(field.type))}
    as_text = [*as_text, *texts.intersection(header)]
    return pa.table(sheets.typed_columns(sheet._replace(key=-1), str(path), decimal, as_text))


def _sheet(text: str, path: Path, key: str, columns: list[str]) -> sheets.Sheet:
    """The column names are the first row that has `key` as a cell, with some delimiter."""
    spelled = {name.lower(): name for name in ("task", *columns, key)}
    for delimiter in sheets.DELIMITERS:
        rows = sheets.rows_of(text, delimiter)
        first = next(
            (n for n, (_, cells) in enumerate(rows) if key.lower() in map(str.lower, cells)), None
        )
        if first is not None:
            (line, header), *body = sheets.padded(rows[first:])
            names = [spelled.get(name.lower(), name) for name in header]
            kept = [(line, names), *(row for row in body if row[1] != header)]
            kept = [(line, list(map(_unescaped, cells))) for line, cells in kept]
            return sheets.Sheet(kept, delimiter, names.index(key))
    raise DataError(f"{path} needs a row of column names, with {key} and what is to be set.")
