"""The text of a column's cells as typed values, where they have one reading."""

import functools
import logging
import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

import pyarrow as pa
from babel import Locale
from babel.numbers import NumberFormatError, parse_decimal

from paimon_video.errors import DataError

_BLANKS = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
_BOOLEANS = {"true": True, "false": False}
_LOCALES = {".": Locale("en"), ",": Locale("de")}  # By their decimal mark.
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-|\u2212(.+)")  # As accountants and typesetters write it.
_DIGITS = re.compile(r"[+-]?(?!0\d)[\d.,' \u2019]+([eE][+-]?\d{1,3})?")  # 007 is a name.
_NO_LIST = re.compile(r"^\D|,0\d|[^\d,]")  # What a list of ids, such as 1,5, would not have.
_MOST_DIGITS = 18  # A longer one is an id, which a number would round.

logger = logging.getLogger("paimon_video")


class Marks(NamedTuple):
    """What is known of a file's decimal mark."""

    given: str | None  # By the user.
    usual: str  # The one that goes with its delimiter.
    is_proven: bool  # Whether some cell is a number only with the usual one, and none otherwise.


@functools.lru_cache(1 << 16)
def _number(cell: str, mark: str) -> Decimal | None:
    text = unicodedata.normalize("NFKC", cell)
    if negative := _NEGATIVE.fullmatch(text):
        text = f"-{negative[negative.lastindex or 0]}"
    if not _DIGITS.fullmatch(text):
        return None
    text = re.sub("[' \u2019]", "," if mark == "." else ".", text)
    try:
        return parse_decimal(text, _LOCALES[mark], strict=True)
    except (NumberFormatError, ArithmeticError):
        return None


def _marks(cell: str) -> set[str]:
    return {mark for mark in _LOCALES if _number(cell, mark) is not None}


def is_number(cell: str) -> bool:
    return bool(_marks(cell))


def marks_of(cells: Iterable[str], given: str | None, usual: str) -> Marks:
    proven = {marks.pop() for marks in map(_marks, set(cells)) if len(marks) == 1}
    return Marks(given, usual, proven == {usual})


def as_text(cells: Sequence[str]) -> pa.Array:
    return pa.array([cell or None for cell in cells], pa.string())


def typed(name: str, cells: Sequence[str], origins: Sequence[str], marks: Marks) -> pa.Array:
    """Return booleans, integers or floats if all of `cells` are such, and else text."""
    given: dict[str, str] = {}  # Each value, and where it first stands.
    for cell, origin in zip(cells, origins, strict=True):
        if cell.lower() not in _BLANKS:
            given.setdefault(cell, origin)
    if given and all(cell.lower() in _BOOLEANS for cell in given):
        return pa.array([_BOOLEANS.get(cell.lower()) for cell in cells])
    possible = set.intersection(set(_LOCALES), *map(_marks, given))
    if not given or not possible:
        odd = [cell for cell in cells if cell in given and not is_number(cell)]
        if given and 2 * len(odd) <= sum(cell in given for cell in cells):
            cell = odd[0] if odd else next(iter(given))
            logger.warning(
                "%s: %r is no number like the others, so its column is text.", given[cell], cell
            )
        return as_text(cells)
    mark = possible.pop() if len(possible) == 1 else _chosen_mark(name, given, marks)
    if not marks.given and (doubt := _doubt(list(given), mark, marks.usual)):
        logger.warning(
            "%s: %r may be a number or not, so %r is text. For numbers, pass --decimal %s",
            *(given[doubt], doubt, name, mark),
        )
        return as_text(cells)
    numbers = [_number(cell, mark) if cell in given else None for cell in cells]
    if any(mark in unicodedata.normalize("NFKC", cell) or "e" in cell.lower() for cell in given):
        return pa.array([None if n is None else float(n) for n in numbers], pa.float64())
    if any(n and n.adjusted() >= _MOST_DIGITS for n in numbers):
        return as_text(cells)
    return pa.array([None if n is None else int(n) for n in numbers], pa.int64())


def _chosen_mark(name: str, given: dict[str, str], marks: Marks) -> str:
    """For cells that are numbers with either mark."""
    if marks.given or marks.is_proven:
        return marks.given or marks.usual
    for cell, origin in given.items():
        if set(cell) & set(_LOCALES) - {marks.usual}:
            raise DataError(
                f"{origin}: {cell} may be a fraction or thousands. Say which mark is the decimal "
                f"one, with --decimal . or --decimal , or else keep it with --text {name}"
            )
    return marks.usual


def _doubt(cells: list[str], mark: str, usual: str) -> str | None:
    """Return a cell that parses as a number, but may as well be a pair or a list."""
    fractions = [cell for cell in cells if mark in cell]
    if not fractions:
        return next((cell for cell in cells if " " in cell), None)  # 640 480
    by_value: dict[Decimal | None, str] = {}
    for cell in fractions:
        value = _number(cell, mark)
        if (
            value
            and value % 1
            and by_value.setdefault(value, cell) != cell
            and cell[0] not in ".,0"
        ):
            return cell  # 1.1 beside 1.10
    are_shares = len(fractions) > 1 and all(cell.startswith("0") for cell in fractions)
    if mark == "," != usual and not are_shares and not any(map(_NO_LIST.search, fractions)):
        return fractions[0]
    return None
