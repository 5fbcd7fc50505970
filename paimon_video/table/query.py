"""What a source asks for. Only this module touches the private parts of pypaimon's queries."""

import copy
import functools
import os
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pyarrow as pa
from pypaimon.multimodal.query import ScanQuery, _PreFilterQuery
from pypaimon.multimodal.table import MultimodalTable
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.snapshot.time_travel_util import SCAN_KEYS
from pypaimon.table.file_store_table import FileStoreTable

from paimon_video.errors import ArgumentError, ArgumentTypeError
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import Location, Options, open_table

Source: TypeAlias = Location | MultimodalTable | FileStoreTable | ScanQuery

SHARED_QUERY = (
    "pypaimon's where() changes its query in place, so two splits of one query add their filters "
    "up. Call scan() or pv.pin() once for each."
)


@dataclass(frozen=True)
class Query:
    """A copy of a scan, which later changes to the user's own query do not reach."""

    table: Any
    predicate: Any = None
    projection: tuple[str, ...] | None = None
    limit: int | None = None

    @classmethod
    def of(cls, source: Source, options: Options = None) -> "Query":
        if isinstance(source, str | os.PathLike):
            return cls(open_table(source, options=options).raw_table)
        if options is not None:
            raise ArgumentError("options= goes with a location; an open table has its own.")
        if isinstance(source, MultimodalTable):
            return cls(source.raw_table)
        if isinstance(source, FileStoreTable):
            return cls(source)
        if isinstance(source, ScanQuery) and not isinstance(source, _PreFilterQuery):
            projection = None if source._projection is None else tuple(source._projection)
            return cls(source._table, source._predicate, projection, source._limit)
        raise ArgumentTypeError(
            "The source must be a location, a pypaimon table or a table.scan() query, "
            f"not {type(source).__name__}."
        )

    def scan(self, tag: str | None = None) -> ScanQuery:
        """Return this as pypaimon's query, moved to `tag` if one is given."""
        moved = {**dict.fromkeys(SCAN_KEYS), "scan.tag-name": tag}
        scan = ScanQuery(self.table.copy(moved) if tag else self.table)
        scan._predicate, scan._limit = self.predicate, self.limit
        scan._projection = None if self.projection is None else list(self.projection)
        return scan

    def with_new_column(self, name: str) -> "Query":
        """pypaimon's table keeps the schema that it was opened with. Look for a later column."""
        if name in self.columns or self.travels:
            return self
        table, own = self.table, self.table.table_schema
        with storage_errors(f"Cannot read the table {self.name}"):
            latest = table.schema_manager.latest()
        added = latest.fields[len(own.fields) :] if latest else []
        if (
            name not in (field.name for field in added)
            or latest.fields[: len(own.fields)] != own.fields
        ):
            return self
        schema = latest.copy(new_options={**latest.options, **own.options})
        place = table.file_io, table.identifier, table.table_path
        return replace(self, table=FileStoreTable(*place, schema, table.catalog_environment))

    @property
    def travels(self) -> bool:
        """Whether it names a snapshot, a tag or a time."""
        return any(self.table.table_schema.options.get(key) is not None for key in SCAN_KEYS)

    def at(self, snapshot_id: int | None) -> "Query":
        """Return this at a snapshot, unless it names one. A tag may have outlived its snapshot."""
        if self.travels or snapshot_id is None:
            return self
        table = self.table.copy_without_time_travel({"scan.snapshot-id": str(snapshot_id)})
        return replace(self, table=table)

    @property
    def name(self) -> str:
        return str(self.table.identifier.get_full_name())

    @property
    def has_joined_filters(self) -> bool:
        return self.predicate is not None and self.predicate.method == "and"

    @property
    def video_columns(self) -> set[str]:
        return set(self.table.options.video_frame_fields())

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return PyarrowFieldParser.from_paimon_schema(self.table.fields)

    @property
    def columns(self) -> list[str]:
        return list(self.table.field_names)


def is_search(source: Any) -> bool:
    return isinstance(source, _PreFilterQuery)


def is_query(source: Any) -> bool:
    return isinstance(source, ScanQuery | MultimodalTable | FileStoreTable)


def table_of(search: Any) -> Any:
    return search._table


def hits_of(search: Any, table: Any, columns: list[str] | None) -> pa.Table:
    """Run a vector or text search on `table`, which is its own at some snapshot."""
    search = copy.copy(search)
    search._table = table
    return (search if columns is None else search.select(columns)).to_arrow()
