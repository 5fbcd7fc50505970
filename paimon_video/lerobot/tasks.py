"""A row's task: the text in its `task` column, or else the one that its `task_index` names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pypaimon.common.predicate_builder import PredicateBuilder
from pypaimon.common.where_parser import parse_where_clause
from pypaimon.schema.data_types import AtomicType, DataField
from pypaimon.table.row.generic_row import GenericRow

from paimon_video.errors import ArgumentError, DataError
from paimon_video.lerobot.metadata import Companions, is_lerobot_table
from paimon_video.loading.source import TaskTexts
from paimon_video.table.index import FrameIndex
from paimon_video.table.query import Query
from paimon_video.table.selection import Selection
from paimon_video.table.snapshot import snapshot_of

TEXT, NUMBER = "task", "task_index"


def task_sources(query: Query) -> list[str]:
    """Return the columns that a row's task comes from. Without any, the table has no tasks."""
    has_text = TEXT in query.columns and query.schema.field(TEXT).type == "string"
    uses = {TEXT: has_text, NUMBER: is_lerobot_table(query.table)}
    return [name for name, is_used in uses.items() if is_used]


def with_tasks(selection: Selection) -> Selection:
    """Have the columns loaded that `task_texts` reads. `task` is then a field, and no column."""
    query = selection.query.with_new_column(TEXT)
    if not (sources := task_sources(query)):
        raise DataError(
            f"task=True needs a table that was imported from LeRobot or has a column {TEXT!r}, "
            f"and {query.name} is neither."
        )
    columns = [name for name in selection.columns if name != TEXT] or selection.columns
    return replace(selection, query=query, columns=columns, extra=(*selection.extra, *sources))


def task_texts(index: FrameIndex) -> TaskTexts:
    query = index.selection.query
    sources = task_sources(query)
    listed = Companions(query.table, index.snapshot).labels("task") if NUMBER in sources else {}
    return TaskTexts(
        TEXT if TEXT in sources else None, NUMBER if NUMBER in sources else None, listed
    )


def where(query: Query, text: str, argument: str) -> Query:
    """Return the query with a further filter, in which `task` is the text on any table."""
    query = query.with_new_column(TEXT)
    fields = list(query.table.fields)
    if TEXT not in query.columns and is_lerobot_table(query.table):
        fields.append(DataField(max(field.id for field in fields) + 1, TEXT, AtomicType("STRING")))
    try:
        predicate = parse_where_clause(text, fields)
    except Exception as error:  # pypaimon's parser raises any type at all.
        raise ArgumentError(
            f"{argument} is no filter on {query.name}: {text!r}. {error}"
        ) from error
    if predicate is None:
        return query
    if is_lerobot_table(query.table) and TEXT in text:
        listed = Companions(query.table, snapshot_of(query.table)).labels("task")
        predicate = _by_number(predicate, query, listed)
    tests = [predicate] if query.predicate is None else [query.predicate, predicate]
    return replace(query, predicate=PredicateBuilder.and_predicates(tests))


def _by_number(predicate: Any, query: Query, listed: Mapping[int, str]) -> Any:
    """Turn each test of the text into one of the numbers whose texts pass it."""
    if predicate.method in ("and", "or"):
        return predicate.new_literals([_by_number(p, query, listed) for p in predicate.literals])
    if predicate.field != TEXT:
        return predicate
    builder, alone = PredicateBuilder(query.table.fields), predicate.new_index(0)
    field = [DataField(0, TEXT, AtomicType("STRING"))]
    numbers = [number for number, text in listed.items() if alone.test(GenericRow([text], field))]
    by_number = builder.is_in(NUMBER, numbers) if numbers else builder.is_null(NUMBER)
    if TEXT not in query.columns:
        return by_number
    has_own = builder.and_predicates([builder.is_not_null(TEXT), predicate])
    return builder.or_predicates(
        [has_own, builder.and_predicates([builder.is_null(TEXT), by_number])]
    )
