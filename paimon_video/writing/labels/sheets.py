"""A CSV of labels, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa

from paimon_video import checks
from paimon_video.errors import DataError
from paimon_video.writing.folders import is_video_name
from paimon_video.writing.labels import numbers
from paimon_video.writing.labels.names import Names, is_title

Row = tuple[int, list[str]]  # Its line, and its cells.

DELIMITERS = ",;\t|"

_NAMES_FILES = re.compile(r"\D*(file|path|video|clip|name|(\b|_)id\b)\D*", re.IGNORECASE)


class Matched(NamedTuple):
    """The rows of a label file that name a video."""

    keys: list[str]
    origins: list[str]  # How a message refers to each.
    values: dict[str, pa.Array]
    unmatched: list[str]  # The keys of the other rows.


class Sheet(NamedTuple):
    rows: list[Row]  # All of one width.
    delimiter: str
    key: int  # The column that names the videos.


def sheet_of(text: str, names: Names) -> Sheet | None:
    """The delimiter is the one with which a column names the most videos, if any does."""
    best, most = None, 0
    for delimiter in DELIMITERS:
        rows = rows_of(text, delimiter)
        count, key = names.key_column([cells for _, cells in rows])
        if count > most:
            best, most = Sheet(padded(rows), delimiter, key), count
    return best


def padded(rows: list[Row]) -> list[Row]:
    width = max(len(cells) for _, cells in rows)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def rows_of(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [cell.strip().lstrip("\ufeff") for cell in row]) for row in reader
        ]
    except csv.Error:
        return []
    return [row for row in rows if any(row[1])]


def read_sheet(
    sheet: Sheet, where: str, names: Names, decimal: str | None, as_text: Collection[str]
) -> Matched:
    rows, delimiter, key = sheet
    _, header = rows[at := _header_row(sheet, where, names)]
    body = [row for row in rows[at + 1 :] if row[1] != header]
    for number, cells in body:  # An open quote swallows the lines after it.
        swallowed = (later.split(delimiter) for cell in cells for later in cell.split("\n")[1:])
        if any(len(parts) > key and names.find(parts[key]) for parts in swallowed):
            raise DataError(f"{where}, line {number}: a quote before this line is not closed.")
    unmatched = [cells[key] for _, cells in body if not names.find(cells[key])]
    body = [(number, cells) for number, cells in body if names.find(cells[key])]
    columns = typed_columns(sheet._replace(rows=[rows[at], *body]), where, decimal, as_text)
    if not columns:
        raise DataError(f"{where} has no column besides the videos' names.")
    origins = [f"{where}, line {number}" for number, _ in body]
    return Matched([cells[key] for _, cells in body], origins, columns, unmatched)


def typed_columns(
    sheet: Sheet, where: str, decimal: str | None, as_text: Collection[str]
) -> dict[str, pa.Array]:
    """Take a sheet that begins with its column names. Return each column but the key."""
    ((line, header), *body), delimiter, key = sheet
    origins = [f"{where}, line {number}" for number, _ in body]
    others = {n: [cells[n] for _, cells in body] for n in range(len(header)) if n != key}
    checks.known_columns(as_text, [name for name in header if name], "--text", where)
    every_cell = (cell for cells in others.values() for cell in cells)
    marks = numbers.marks_of(every_cell, decimal, "," if delimiter == ";" else ".")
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
            raise DataError(f"{where}, line {line}: two columns are named {name!r}.")
        is_text = name in as_text
        columns[name] = (
            numbers.as_text(cells) if is_text else numbers.typed(name, cells, origins, marks)
        )
    return columns


def _header_row(sheet: Sheet, where: str, names: Names) -> int:
    """Tell the column names from titles before them, and from rows of other videos after them."""
    rows, key = [cells for _, cells in sheet.rows], sheet.key
    first = next(number for number, cells in enumerate(rows) if names.find(cells[key]))
    possible = [n for n in range(first) if rows[n][key] and not is_video_name(rows[n][key])]
    filled = {n: sum(map(bool, rows[n])) for n in possible}
    widest = max(filled.values(), default=0)
    wide = [n for n in possible if filled[n] > 1 and filled[n] >= widest - 1]
    wide = [n for n in wide if not any(map(numbers.is_number, rows[n]))] or wide
    titled = [n for n in wide if is_title(rows[n][key])]
    if not (found := titled or wide or possible):
        raise DataError(f"{where} needs a row of column names above line {sheet.rows[first][0]}.")
    if titled or is_video_name(rows[first][key]):
        return found[-1]
    if not _differs(rows[found[0]], rows[found[0] + 1 :], key):
        raise DataError(
            f"{where}, line {sheet.rows[found[0]][0]} looks like a row of labels. The file needs a "
            "row of column names. If this is one, call the column of videos `file`."
        )
    return found[0]


def _differs(row: list[str], below: Sequence[list[str]], key: int) -> bool:
    """Whether something shows that a row is no labelled video, although it could name one."""
    columns = [[cell for cell in cells if cell] for cells in zip(*below, strict=True)]
    pairs = [(cell, column) for cell, column in zip(row, columns, strict=True) if cell and column]
    if any(
        cell in column or (numbers.is_number(cell) and cell == row[key]) for cell, column in pairs
    ):
        return False
    if any(not numbers.is_number(c) and all(map(numbers.is_number, column)) for c, column in pairs):
        return True
    has_digits = [re.search(r"\d", cell) is not None for cell in (row[key], *columns[key])]
    if _NAMES_FILES.fullmatch(row[key]):
        return all(has_digits[1:]) or not all(map(_NAMES_FILES.fullmatch, columns[key]))
    return not has_digits[0] and all(has_digits[1:])
