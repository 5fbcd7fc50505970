"""The text of spreadsheet cells as typed values."""

import re
from collections.abc import Iterable, Sequence

import pyarrow as pa

from paimon_video.errors import DataError

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_SPACES = " \u00a0\u202f'\u2019"
_MINUS = str.maketrans("\u2212", "-")


def _pattern(decimal: str, other: str) -> re.Pattern[str]:
    """No leading zeros: 007 is a name."""
    whole = rf"(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{other}{_SPACES}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?")


_NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _marks(cell: str) -> set[str]:
    """Return the decimal marks under which `cell` is a number."""
    return {mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(cell.translate(_MINUS))}


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that some of `cells` prove, unless others prove the other."""
    proven = {marks.pop() for marks in map(_marks, cells) if len(marks) == 1}
    return proven.pop() if len(proven) == 1 else None


def typed(cells: Sequence[str], origins: Sequence[str], mark: str | None, usual: str) -> pa.Array:
    """Return booleans, integers or floats if all of `cells` are such, and else text.

    Args:
        mark: the decimal mark that is known for the file.
        usual: the one that goes with its delimiter, which settles 1.234 but not 1,234 or so.
    """
    given = [cell for cell in cells if cell.lower() not in _BLANKS]
    if given and all(cell.lower() in _BOOLEANS for cell in given):
        return pa.array([_BOOLEANS.get(cell.lower()) for cell in cells])
    marks = set.intersection({".", ","}, *map(_marks, given))
    if not given or not marks:
        return pa.array([cell or None for cell in cells], pa.string())
    if len(marks) == 1:
        mark = marks.pop()
    for cell, origin in zip(cells, origins, strict=True):
        if mark is None and set(cell) & {".", ","} - {usual}:
            raise DataError(
                f"{origin}: {cell} may be a fraction or thousands. "
                "Say which mark is the decimal one: --decimal . or --decimal ,"
            )
    mark = mark or usual
    drop = str.maketrans(mark, ".", _SPACES + ",."[mark == ","])
    texts = [None if c.lower() in _BLANKS else c.translate(_MINUS).translate(drop) for c in cells]
    if all(re.fullmatch(r"[+-]?[0-9]+", text) for text in texts if text):
        if max(len(text or "") for text in texts) > 18:  # An id, which a number would round.
            return pa.array([cell or None for cell in cells], pa.string())
        return pa.array([text and int(text) for text in texts], pa.int64())
    return pa.array([text and float(text) for text in texts], pa.float64())
