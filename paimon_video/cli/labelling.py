"""Set a table's columns from a file, which may be an edited list of its episodes."""

import logging
import math
from pathlib import Path
from typing import Any

import pyarrow as pa

from paimon_video.cli import episode_files
from paimon_video.curating.columns import set_columns
from paimon_video.errors import DataError
from paimon_video.table.query import Query
from paimon_video.wording import counted
from paimon_video.writing.commit import latest_snapshot

_MEASURED = {"length", "seconds", "fps"}
_OF_A_CAMERA = "width", "height", "codec", "has_sound"

logger = logging.getLogger("paimon_video")


def run(
    table: Any,
    path: Path,
    keys: tuple[str, str],
    decimal: str | None,
    encoding: str | None,
    as_text: list[str],
) -> dict[str, Any]:
    (group_key, order_key), query = keys, Query.of(table)
    rows = episode_files.read_rows(path, group_key, decimal, encoding, as_text, query.schema)
    names, is_by_frame = rows.column_names, order_key in rows.column_names
    if group_key not in names or {*names} <= {*keys} or not len(rows):
        raise DataError(f"{path} needs rows with {group_key} and a column to set. It has {names}.")
    if not is_by_frame:
        rows = _only_edits(rows, query, keys, path)
    columns = [name for name in rows.column_names if name not in keys]
    if columns:
        table = set_columns(
            table, rows, group_key=group_key, order_key=order_key, keep_if_null=True
        )
    return {
        "table": table.name,
        "columns": columns,
        "passed_over": [name for name in names if name not in rows.column_names],
        "by": "frame" if is_by_frame else "episode",
        "rows": len(rows),
        "snapshot": latest_snapshot(table),
    }


def _only_edits(rows: pa.Table, query: Query, keys: tuple[str, str], path: Path) -> pa.Table:
    """Take out what `episodes` worked out, and what only repeats the table's values.

    An episode's `task` there is its first row's, which must not replace those of its other rows.
    """
    names, (group_key, order_key) = set(rows.column_names), keys
    cameras = {f"{column}_{what}" for column in query.columns for what in _OF_A_CAMERA}
    is_listing = len(names & _MEASURED) > 1 or len(names & cameras) > 2
    if not is_listing and "task" not in names:
        return rows
    derived = names & {*_MEASURED, *cameras} if is_listing else set()
    known: list[dict[str, Any]] = [{}] * len(rows)
    if order_key in query.columns:
        from paimon_video.datasets.episodes import episodes  # Loads torch.

        listed = episodes(query.scan(), group_key=group_key, order_key=order_key)
        by_key = {row[group_key]: row for row in listed.to_pylist()}
        known = [by_key.get(key, {}) for key in rows[group_key].to_pylist()]
        if is_listing:
            derived |= names.intersection(listed.column_names) - {*query.columns, "task"}
            _check_lengths(rows, known, group_key, path)
    edits = {group_key: rows[group_key]}
    for name in rows.column_names:
        is_renamed = name.removesuffix("_column") in derived & {*query.columns} - {name}
        if name != group_key and (is_renamed or name not in derived):
            values = _changed(name, rows[name], [row.get(name) for row in known])
            if values.null_count < len(values):
                edits[name.removesuffix("_column") if is_renamed else name] = values
    return pa.table(edits)


def _check_lengths(rows: pa.Table, known: list[dict[str, Any]], key: str, path: Path) -> None:
    """A deleted episode's number may since have gone to another."""
    lengths = rows["length"].to_pylist() if "length" in rows.column_names else []
    for length, row in zip(lengths, known, strict=False):
        if row and length not in (None, row["length"]):
            raise DataError(
                f"{path} gives {key} {row[key]!r} a length of {length}, and the table "
                f"{row['length']}. If it is still the same episode, delete the column length."
            )


def _changed(name: str, values: pa.ChunkedArray, olds: list[Any]) -> pa.Array:
    """Return the values, with NULL for each that the table has already."""
    news = [
        None if _is_same(new, old) else new
        for new, old in zip(values.to_pylist(), olds, strict=True)
    ]
    if replaced := [(o, n) for o, n in zip(olds, news, strict=True) if None not in (o, n)]:
        logger.warning(
            "%s: replacing %s, such as %r by %r.",
            name,
            counted(len(replaced), "value"),
            *replaced[0],
        )
    return pa.array(news, values.type)


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(old, float) and isinstance(new, int | float):  # A spreadsheet rounds.
        return math.isclose(new, old, rel_tol=1e-8)
    return (
        old is not None
        and str(episode_files.as_cell(new)).strip() == str(episode_files.as_cell(old)).strip()
    )
