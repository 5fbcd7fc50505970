"""Small tables that the user hands over: keys, segments, new values."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from paimon_video.errors import ArgumentTypeError, DataError


def as_arrow(rows: Any, argument: str) -> pa.Table:
    """Take an Arrow table, a pandas or Polars DataFrame, a dict of columns or a list of dicts."""
    try:
        if isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows):
            return pa.Table.from_pylist(rows)
        # Polars' own method gives types that an older pyarrow can cast.
        return pa.table(rows.to_arrow() if hasattr(rows, "to_arrow") else rows)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise ArgumentTypeError(
            f"{argument} must be an Arrow table, a DataFrame or a dict of columns, and this "
            f"{type(rows).__name__} makes no table: {error}"
        ) from error


def cast_keys(rows: pa.Table, kinds: Mapping[str, pa.DataType], argument: str) -> pa.Table:
    """Return those of the key columns that `rows` has, in the table's types."""
    columns = {}
    for name in (name for name in kinds if name in rows.column_names):
        try:
            columns[name] = rows[name].cast(kinds[name])
        except pa.ArrowException as error:
            raise DataError(
                f"The key {name!r} is {rows[name].type} in {argument}, which does not fit the "
                f"table's {kinds[name]}: {error}"
            ) from error
        if columns[name].null_count:
            row = columns[name].is_null().index(True)
            raise DataError(f"The key {name!r} is NULL in row {row} of {argument}.")
    return pa.table(columns)
