"""Set a table's columns from a file."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from paimon_video.cli import episode_files
from paimon_video.curating.columns import set_columns
from paimon_video.errors import DataError
from paimon_video.table.query import Query
from paimon_video.writing.commit import latest_snapshot

_DESCRIBED = {"length", "seconds", "fps", "task"}  # What every file from `episodes` has.


def run(
    table: Any,
    path: Path,
    keys: tuple[str, str],
    decimal: str | None,
    encoding: str | None,
    as_text: list[str],
) -> dict[str, Any]:
    group_key, order_key = keys
    texts = {field.name for field in Query.of(table).schema if pa.types.is_string(field.type)}
    rows = episode_files.read_rows(path, group_key, decimal, encoding, as_text, {*texts, "task"})
    names, is_by_frame = rows.column_names, order_key in rows.column_names
    if group_key not in names or {*names} <= {*keys} or not len(rows):
        raise DataError(f"{path} needs rows with {group_key} and a column to set. It has {names}.")
    if (
        not is_by_frame
        and _DESCRIBED.intersection(names)
        and order_key in table.raw_table.field_names
    ):
        from paimon_video.datasets.episodes import episodes

        described = episodes(table, group_key=group_key, order_key=order_key)
        rows = episode_files.without_unchanged(rows, described, group_key)
    columns = [name for name in rows.column_names if name not in keys]
    if columns:
        table = set_columns(table, rows, group_key=group_key, order_key=order_key)
    return {
        "table": table.name,
        "columns": columns,
        "unchanged": [name for name in names if name not in rows.column_names],
        "by": "frame" if is_by_frame else "episode",
        "rows": len(rows),
        "snapshot": latest_snapshot(table),
    }
