"""Sort the rows of a scan into unbroken sequences."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from paimon_video.errors import DataError
from paimon_video.table.cells import Int64s


class Sequences(NamedTuple):
    """Runs of rows that share a group key and whose order key rises by one.

    A *position* counts rows in the order of (group key, order key).
    """

    keys: pa.Array
    first_orders: Int64s
    starts: Int64s
    lengths: Int64s
    scan_rows: NDArray[np.integer[Any]] | None  # By position; None if the scan came sorted.

    def rows(self, positions: Int64s) -> Int64s:
        return positions if self.scan_rows is None else self.scan_rows[positions].astype(np.int64)

    def orders(self, positions: Int64s) -> Int64s:
        at = np.searchsorted(self.starts, positions, side="right") - 1
        orders: Int64s = self.first_orders[at] + positions - self.starts[at]
        return orders

    def identify(self, position: int) -> tuple[Any, int]:
        """Return the group key and the order key at `position`."""
        at = int(np.searchsorted(self.starts, position, side="right")) - 1
        return self.keys[at].as_py(), int(self.first_orders[at] + position - self.starts[at])


def find_sequences(keys: pa.Table, table_name: str, split_at_gaps: bool) -> Sequences:
    """Sort `keys`, which holds the group key and then the order key of every row."""
    group_key, order_key = keys.column_names
    _check_keys(keys, table_name)
    order = pc.sort_indices(keys, [(group_key, "ascending"), (order_key, "ascending")])
    rows = order.to_numpy()
    is_sorted = bool((rows[1:] > rows[:-1]).all())
    if not is_sorted:
        keys = keys.take(order)
    groups = keys[0].combine_chunks()
    orders = keys[1].cast(pa.int64()).to_numpy()

    same_group = pc.equal(groups[1:], groups[:-1]).to_numpy(zero_copy_only=False)
    steps = np.diff(orders)
    for at in np.flatnonzero(same_group & (steps == 0))[:1]:
        raise DataError(
            f"{table_name} has a duplicate: {group_key} {groups[at].as_py()!r} has "
            f"{order_key} {orders[at]} twice. Filter or delete one of the rows."
        )
    gaps = same_group & (steps != 1)
    for at in () if split_at_gaps else np.flatnonzero(gaps)[:1]:
        raise DataError(
            f"{group_key} {groups[at].as_py()!r} of {table_name} is not contiguous: "
            f"{order_key} {orders[at]} is followed by {orders[at + 1]}. "
            "Pass gaps='split' to keep each window within an unbroken run."
        )
    starts = np.flatnonzero(np.r_[True, ~same_group | gaps])
    return Sequences(
        keys=groups.take(starts),
        first_orders=orders[starts],
        starts=starts,
        lengths=np.diff(starts, append=len(orders)),
        scan_rows=None if is_sorted else rows.astype(np.min_scalar_type(len(rows))),
    )


def _check_keys(keys: pa.Table, table_name: str) -> None:
    group_key, order_key = keys.column_names
    for name in keys.column_names:
        if keys[name].null_count:
            raise DataError(
                f"The key {name!r} of {table_name} is null in {keys[name].null_count} rows. "
                f"Leave them out with .where('{name} IS NOT NULL')."
            )
    if not pa.types.is_integer(keys[1].type):
        raise DataError(
            f"order_key {order_key!r} of {table_name} must hold integers, not {keys[1].type}."
        )
    if pa.types.is_nested(keys[0].type):
        raise DataError(f"group_key {group_key!r} of {table_name} cannot be a {keys[0].type}.")
    if pa.types.is_floating(keys[0].type) and pc.any(pc.is_nan(keys[0])).as_py():
        raise DataError(f"group_key {group_key!r} of {table_name} holds NaN, which names no group.")
