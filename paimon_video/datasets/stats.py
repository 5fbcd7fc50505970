"""Statistics for normalization."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paimon_video import checks
from paimon_video.arrays import evenly
from paimon_video.errors import ArgumentError, DataError
from paimon_video.lerobot.hints import select_features
from paimon_video.loading.reader import RowReader
from paimon_video.loading.statistics import QUANTILES, Stats, count_pixels, describe
from paimon_video.options import Decode
from paimon_video.table.location import Options
from paimon_video.table.query import SHARED_QUERY, Query, Source
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY, DecodeArgument
from paimon_video.table.snapshot import PinnedScan
from paimon_video.table.values import is_numeric, to_numpy


def compute_stats(
    source: Source,
    columns: str | Iterable[str] | None = None,
    *,
    quantiles: Iterable[float] = QUANTILES,
    image_sample: int = 256,
    decode: DecodeArgument = None,
    expand: str | None = None,
    group_key: str = GROUP_KEY,
    order_key: str = ORDER_KEY,
    options: Options = None,
) -> dict[str, Stats]:
    """Return `min`, `max`, `mean`, `std`, `count` and `q01` to `q99` of each column.

    Numeric columns are described exactly, over the rows of the query that are not NULL.

    Args:
        columns: by default the numeric ones, for which nothing is decoded.
        image_sample: a camera that `columns` names is described by every pixel of this many
            evenly spaced rows, as `[C, 1, 1]`. 8-bit values are on a scale of 0 to 1.
    """
    query = Query.of(source, options)
    levels = [checks.finite(q, "quantiles") for q in checks.items(quantiles, "quantiles")]
    if not all(0 <= level <= 1 for level in levels):
        raise ArgumentError(f"quantiles run from 0 to 1, not {levels}.")
    image_sample = checks.integer(image_sample, "image_sample")
    if columns is None:
        selected = query.projection or query.columns
        columns = [name for name in selected if is_numeric(query.schema.field(name).type)]
    names = checks.column_list(columns, query.columns, "columns", f"the table {query.name}")
    numeric = [name for name in names if is_numeric(query.schema.field(name).type)]
    rows = PinnedScan(query, numeric).to_table() if numeric else {}
    stats = {name: describe(_numbers(query, name, rows[name]), levels) for name in numeric}
    if cameras := [name for name in names if name not in numeric]:
        selection = select_features(
            query, cameras, group_key, order_key, decode or Decode(), expand, keys=True
        )
        for name in (name for name in cameras if name not in selection.decodes):
            raise DataError(
                f"The column {name!r} of {query.name} has no mean. If it holds frames, name it "
                "in decode=."
            )
        reader = RowReader(selection, "split")
        sample = evenly(np.arange(reader.index.sequences.row_count), image_sample)
        stats |= {name: count_pixels(reader, name, sample).describe(levels) for name in cameras}
    return stats


def _numbers(query: Query, column: str, values: pa.ChunkedArray) -> NDArray[Any]:
    if not len(values):
        hint = f" {SHARED_QUERY}" if query.has_joined_filters else ""
        raise DataError(f"No row of {query.name} is selected, so there are no statistics.{hint}")
    if (numbers := to_numpy(values.drop_null().combine_chunks())) is None:
        raise DataError(
            f"The arrays in the column {column!r} of {query.name} hold NULLs or differ in length. "
            "Leave it out of columns=, or filter those rows out."
        )
    return numbers
