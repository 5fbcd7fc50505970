"""The text of spreadsheet cells as typed values."""

import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence

import pyarrow as pa

from paimon_video.errors import DataError

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_SPACES = " \u00a0\u202f'\u2019"
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-|\u2212(.+)")  # As accountants and typesetters write it.

logger = logging.getLogger("paimon_video")


def _pattern(decimal: str, other: str) -> re.Pattern[str]:
    """No leading zeros: 007 is a name."""
    whole = rf"(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{other}{_SPACES}][0-9]{{3}})+)"
    return re.compile(rf"[+-]?({whole}([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][+-]?[0-9]+)?")


_NUMBERS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _usual_form(cell: str) -> str:
    text = "".join(str(unicodedata.decimal(letter, letter)) for letter in cell)  # type: ignore[arg-type]
    negative = _NEGATIVE.fullmatch(text := text.replace("\uff0e", ".").replace("\uff0d", "-"))
    return f"-{negative[negative.lastindex or 0]}" if negative else text


def _marks(cell: str) -> set[str]:
    """Return the decimal marks under which `cell` is a number."""
    return {mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(_usual_form(cell))}


def is_number(cell: str) -> bool:
    return bool(_marks(cell))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the mark that some of `cells` prove, unless others prove the other."""
    proven = {marks.pop() for marks in map(_marks, cells) if len(marks) == 1}
    return proven.pop() if len(proven) == 1 else None


def typed(cells: Sequence[str], origins: Sequence[str], mark: str | None, usual: str) -> pa.Array:
    """Return booleans, integers or floats if all of `cells` are such, and else text.

    Args:
        mark: the decimal mark that is known for the file.
        usual: the one that goes with its delimiter, and is trusted if the cells have no other.
    """
    given = [cell for cell in cells if cell.lower() not in _BLANKS]
    if given and all(cell.lower() in _BOOLEANS for cell in given):
        return pa.array([_BOOLEANS.get(cell.lower()) for cell in cells])
    marks = set.intersection({".", ","}, *map(_marks, given))
    if not given or not marks:
        odd = [
            (c, at)
            for c, at in zip(cells, origins, strict=True)
            if c.lower() not in _BLANKS and not _marks(c)
        ]
        if given and 2 * len(odd) <= len(given):
            cell, origin = odd[0] if odd else (given[0], origins[0])
            logger.warning(
                "%s: %r is no number like the others, so its column is text.", origin, cell
            )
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
    texts = [None if c.lower() in _BLANKS else _usual_form(c).translate(drop) for c in cells]
    if all(re.fullmatch(r"[+-]?[0-9]+", text) for text in texts if text):
        if max(len(text or "") for text in texts) > 18:  # An id, which a number would round.
            return pa.array([cell or None for cell in cells], pa.string())
        return pa.array([text and int(text) for text in texts], pa.int64())
    return pa.array([text and float(text) for text in texts], pa.float64())
