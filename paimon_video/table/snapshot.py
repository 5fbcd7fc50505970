"""One snapshot of a query, planned once and read as a stream."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pypaimon.read.push_down_utils import predicate_field_names
from pypaimon.snapshot.time_travel_util import TimeTravelUtil
from pypaimon.utils.range import Range

from paimon_video.errors import DataError, StorageError
from paimon_video.storage.errors import EXPIRED, storage_errors
from paimon_video.storage.remote import with_own_client
from paimon_video.table.query import Query
from paimon_video.table.workarounds import follow_renames, known_cause

_MAX_ROW_RANGES = 10_000


def snapshot_of(table: Any, planned: int | None = None) -> Any:
    """Return the snapshot that the table's options name, or else the planned or latest one."""
    snapshots = table.snapshot_manager()
    named = TimeTravelUtil.try_travel_to_snapshot(  # A tag outlives its snapshot's file.
        table.options.options, table.tag_manager(), snapshots
    )
    if named:
        return named
    return snapshots.get_snapshot_by_id(planned) if planned else snapshots.get_latest_snapshot()


class PinnedScan:
    """The files of one snapshot that hold `columns`. Later commits do not change them."""

    def __init__(
        self, query: Query, columns: Sequence[str], rows_at_once: int | None = None
    ) -> None:
        self._query = query
        self._columns = list(columns)
        self._doing = f"Cannot read the table {query.name}"
        with self._explained():
            settings = {"read.batch-size": str(rows_at_once)} if rows_at_once else {}
            settings["blob-as-descriptor"] = "true"
            self.table = with_own_client(query.table).copy_without_time_travel(settings)
            plan = self._builder(self._columns).new_scan().plan()
            follow_renames(self.table, plan.splits())
            self.snapshot_id: int | None = plan.snapshot_id
            self.snapshot = self.snapshot_id and snapshot_of(self.table, self.snapshot_id)
            narrowed = self._narrowed(plan)
            self._splits = plan.splits() if narrowed is None else narrowed
        self.schema = pa.schema(
            [
                query.schema.field(name) if name != "_ROW_ID" else (name, pa.int64())
                for name in columns
            ]
        )

    @property
    def masked_columns(self) -> set[str]:
        """The columns that the catalog masks for this user."""
        rules = (getattr(split, "auth_result", None) for split in self._splits)
        return {name for rule in rules if rule for name in rule.column_masking or ()}

    @functools.cached_property
    def files(self) -> list[Any]:
        return list({f.file_name: f for split in self._splits for f in split.files}.values())

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._explained():
            yield from self._read(self._columns, self._splits)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with storage_errors(self._doing, EXPIRED):
                yield
        except StorageError as error:
            if cause := known_cause(self._query.table, self._columns, error.__cause__):
                raise DataError(f"{self._doing}: {cause} ({error.__cause__})") from error
            raise

    def to_table(self) -> pa.Table:
        parts = [pa.Table.from_batches([batch]).cast(self.schema) for batch in self.batches()]
        return pa.concat_tables(parts or [self.schema.empty_table()])

    def _builder(self, columns: list[str]) -> Any:
        builder = self.table.new_read_builder()
        if self._query.predicate is not None:
            builder = builder.with_filter(self._query.predicate)
            tested = sorted(predicate_field_names(self._query.predicate))
            columns = list(dict.fromkeys([*columns, *tested]))
        if self._query.limit is not None:
            builder = builder.with_limit(self._query.limit)
        return builder.with_projection(columns)

    def _read(self, columns: list[str], splits: list[Any]) -> Iterator[pa.RecordBatch]:
        reader = self._builder(columns).new_read().to_arrow_batch_reader(splits, parallelism=1)
        yield from (batch.select(columns) for batch in reader if batch.num_rows)

    def _narrowed(self, plan: Any) -> list[Any] | None:
        """Filter on the small columns first: pypaimon builds every video cell it passes."""
        query = self._query
        if (
            query.predicate is None
            or query.limit is not None
            or not query.video_columns.intersection(self._columns)
            or self.table.options.query_auth_enabled
        ):
            return None
        found = [batch.column(0).to_numpy() for batch in self._read(["_ROW_ID"], plan.splits())]
        if not found:
            return []
        ids = np.sort(np.concatenate(found))
        breaks = np.flatnonzero(np.diff(ids) != 1)
        if len(breaks) >= _MAX_ROW_RANGES:
            return None
        bounds = zip(
            ids[np.r_[0, breaks + 1]].tolist(), ids[np.r_[breaks, -1]].tolist(), strict=True
        )
        scan = self._builder(self._columns).new_scan()
        narrowed = scan.with_row_ranges([Range(first, last) for first, last in bounds]).plan()
        follow_renames(self.table, narrowed.splits())
        return list(narrowed.splits()) if narrowed.snapshot_id == plan.snapshot_id else None
