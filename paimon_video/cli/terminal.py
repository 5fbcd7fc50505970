"""Write to the terminal. Text from a table stays text: it cannot move the cursor or set colours."""

import json
import logging
import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any


def plain(value: object) -> str:
    """Spell out control characters, line breaks among them."""
    return "".join(
        ascii(letter)[1:-1]
        if unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else letter
        for letter in str(value)
    )


def say(lines: Iterable[str], *, is_error: bool = False) -> None:
    stream = sys.stderr if is_error else sys.stdout
    for line in lines:
        encoding = stream.encoding or "utf-8"
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def show(report: dict[str, Any], as_json: bool, lines: Callable[[Any], Iterable[str]]) -> None:
    if as_json:
        print(json.dumps(report, indent=2, default=str))
    else:
        say(lines(report))


def aligned(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    from tabulate import tabulate

    cells = [["-" if cell is None else plain(cell) for cell in row] for row in rows]
    return tabulate(cells, list(map(plain, heading)), "plain", disable_numparse=True).split("\n")


class Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say([f"warning: {record.getMessage()}"], is_error=True)
