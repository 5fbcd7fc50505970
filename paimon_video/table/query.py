"""What a source asks for. This is the one module that touches pypaimon's private attributes."""

import os
from dataclasses import dataclass
from typing import Any, TypeAlias

from pypaimon.multimodal.query import ScanQuery, _PreFilterQuery
from pypaimon.multimodal.table import MultimodalTable
from pypaimon.table.file_store_table import FileStoreTable

from paimon_video import checks
from paimon_video.errors import ArgumentError, ArgumentTypeError
from paimon_video.table.location import Location, Options, open_table

Source: TypeAlias = Location | MultimodalTable | FileStoreTable | ScanQuery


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

    @property
    def name(self) -> str:
        return str(self.table.identifier.get_full_name())

    @property
    def video_columns(self) -> set[str]:
        return set(self.table.options.video_frame_fields())

    def value_columns(self, columns: Any, group_key: str, order_key: str) -> list[str]:
        """Check the keys, and return the columns to read: by default all that are selected."""
        known, owner = list(self.table.field_names), f"the table {self.name}"
        checks.known_columns([group_key], known, "group_key", owner)
        checks.known_columns([order_key], known, "order_key", owner)
        if group_key == order_key:
            raise ArgumentError("group_key and order_key must name different columns.")
        if columns is None:
            selected = known if self.projection is None else self.projection
            columns = [name for name in selected if name not in (group_key, order_key)]
        names = checks.column_list(columns, known, "columns", owner)
        if not names:
            raise ArgumentError("columns must name at least one column besides the keys.")
        if group_key in names or order_key in names:
            raise ArgumentError(
                f"columns must not include {group_key!r} or {order_key!r}: "
                "every sample has its group and order keys already."
            )
        return names
