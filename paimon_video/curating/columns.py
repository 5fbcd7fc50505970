"""Add columns to a table, or change their values."""

import contextlib
import json
import logging
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pypaimon.multimodal.table import MultimodalTable
from pypaimon.schema.data_types import PyarrowFieldParser
from pypaimon.schema.schema_change import SchemaChange

from paimon_video import checks
from paimon_video.curating.keys import match_rows
from paimon_video.errors import ArgumentError, ArgumentTypeError, DataError, PaimonVideoError
from paimon_video.lerobot import metadata, tasks
from paimon_video.lerobot.features import BOOKKEEPING
from paimon_video.storage.errors import storage_errors
from paimon_video.table.given import as_arrow
from paimon_video.table.location import Location, Options, open_table
from paimon_video.table.query import Query
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY
from paimon_video.table.snapshot import ROW_ID, PinnedScan
from paimon_video.table.values import is_array
from paimon_video.writing.commit import commit_staged, latest_snapshot
from paimon_video.writing.destination import with_columns
from paimon_video.writing.fitting import cast_column
from paimon_video.writing.rows import stored_type, to_table
from paimon_video.writing.updates import Changes, Finish, stage_update
from paimon_video.writing.writer import kept_episode_note

logger = logging.getLogger("paimon_video")


def set_columns(
    table: Location | MultimodalTable,
    values: Any,
    *,
    group_key: str = GROUP_KEY,
    order_key: str = ORDER_KEY,
    options: Options = None,
    keep_if_null: bool = False,
) -> MultimodalTable:
    """Add columns to a table, or change their values, in one snapshot. No video is rewritten.

    Rows that `values` does not name keep what they had, which in a new column is NULL. Keys that
    match no row are counted in a warning. A new column of equally long lists of floats becomes a
    vector column, which `table.search` can use. A column named `task` is the task's text for
    every reader, and NULL in it leaves a row's task as it is.

    Args:
        table: a location or a pypaimon table. It needs data evolution, as all imported tables have.
        values: an Arrow table, a DataFrame, a dict of columns or a list of dicts. With only the
            group key, a row sets a whole episode. With the order key too, it sets one frame.
        group_key: the column that names an episode.
        order_key: the column that counts its frames.
        options: the catalog's options, if `table` is a location.
        keep_if_null: a NULL among the values leaves what the row has, rather than clearing it.

    Returns:
        The table, with its new columns.

    Raises:
        ValueError: a key comes twice, no key matches, or a column cannot take the values.
        OSError: the table cannot be written, or another writer changed the same values meanwhile.

    Example:
        >>> table = pv.set_columns(table, {"episode_index": [0, 1], "split": ["train", "test"]})
        >>> pv.episodes(table)["split"].to_pylist()
        ['train', 'test']
    """
    given = table
    if isinstance(table, MultimodalTable) and options is None:
        table = with_columns(table.catalog, table.identifier, pa.schema([]))
    elif isinstance(table, MultimodalTable):
        raise ArgumentError("options= goes with a location; an open table has its own.")
    else:
        table = open_table(table, options=options)
    query, rows = Query.of(table), _as_rows(values)
    _check_table(query)
    checks.known_columns([group_key], query.columns, "group_key", f"the table {query.name}")
    keys = [name for name in (group_key, order_key) if name in rows.column_names]
    if group_key not in keys:
        raise ArgumentError(
            f"The values need the column {group_key!r}, and have {rows.column_names}."
        )
    checks.known_columns(keys, query.columns, "The values", f"the table {query.name}")
    new = _fitted(query, rows.drop_columns(keys), keep_if_null)
    with storage_errors(f"Cannot change {query.name}"):
        snapshot = latest_snapshot(table)
    kept = [name for name in new.column_names if keep_if_null or name == tasks.TEXT]
    changes = Changes(*match_rows(query.at(snapshot), rows.select(keys)), new, kept)
    with _adding_columns(table, new.schema) as changed:
        _commit(changed, Query.of(changed).at(snapshot), changes, _task_filler(query, new))
    if isinstance(given, MultimodalTable):  # Or it would go on reading with its old schema.
        given.raw_table = changed.raw_table
    return changed


def _as_rows(values: Any) -> pa.Table:
    if hasattr(values, "reset_index") and any(values.index.names):  # As pandas' groupby leaves it.
        values = values.reset_index()
    if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "reset_index"):
        values = as_arrow(values, "values")
    if isinstance(values, str):
        raise ArgumentTypeError("values must be rows. `paimon-video label` takes a file of them.")
    return to_table(values, "the values")


def _check_table(query: Query) -> None:
    settings = query.table.options
    if not (settings.data_evolution_enabled() and settings.row_tracking_enabled()):
        raise ArgumentError(
            f"Paimon can change single columns only in a table with data-evolution.enabled, and "
            f"{query.name} is none. Use Spark's UPDATE or MERGE INTO."
        )
    if settings.query_auth_enabled:
        raise ArgumentError(
            f"The catalog may filter or mask {query.name}, so it is not changed here."
        )


def _fitted(query: Query, rows: pa.Table, keep_if_null: bool) -> pa.Table:
    """Return the values in the types that the table has, or will have."""
    if not rows.num_columns or not rows.num_rows:
        raise ArgumentError("The values need at least one row, and a column besides the keys.")
    fixed = {*query.table.partition_keys, GROUP_KEY, ORDER_KEY}
    if metadata.is_lerobot_table(query.table):
        fixed.update(BOOKKEEPING)
    folded, columns = {name.lower(): name for name in query.columns}, {}
    for name in sorted(rows.column_names, key=[*query.columns, *rows.column_names].index):
        values = rows[name].combine_chunks()
        if (
            not name.strip()
            or name.startswith("_")
            or folded.setdefault(name.lower(), name) != name
        ):
            similar = f": the table has {folded[name.lower()]!r}" if name.lower() in folded else ""
            raise ArgumentError(f"{name!r} cannot name a new column{similar}.")
        field = query.schema.field(name) if name in query.columns else _new_field(name, values)
        if name in fixed or pa.types.is_large_binary(field.type):
            hint = " Set the column 'task' to the text instead." if name == tasks.NUMBER else ""
            raise ArgumentError(f"The column {name!r} of {query.name} cannot be set.{hint}")
        if values.null_count and not field.nullable and not keep_if_null:
            raise DataError(f"The column {name!r} of {query.name} takes no NULL.")
        try:
            columns[name] = cast_column(values, field, "the values")
        except DataError as error:
            raise DataError(
                f"{error}. A column keeps its type, so give these a new name."
            ) from error
    return pa.table(columns)


def _new_field(name: str, values: pa.Array) -> pa.Field:
    kind = stored_type(values.type)
    if is_array(kind) and pa.types.is_floating(kind.value_type):
        lengths = pc.list_value_length(values).drop_null().unique().to_pylist()
        kind = pa.list_(kind.value_type, lengths[0]) if len(lengths) == 1 and lengths[0] else kind
    if name == tasks.TEXT and not pa.types.is_string(kind):
        raise DataError(f"The column {name!r} holds a task's text, so it cannot be {kind}.")
    try:
        PyarrowFieldParser.to_paimon_type(kind, True)
    except ValueError as error:
        why = "it has no value" if pa.types.is_null(kind) else f"it is {kind}"
        raise DataError(f"Paimon cannot store the new column {name!r}: {why}.") from error
    return pa.field(name, kind)


def _task_filler(query: Query, new: pa.Table) -> Finish | None:
    """A new `task` column gets every row's text, so that plain SQL finds them all."""
    if tasks.TEXT not in new.column_names or tasks.task_sources(query) != [tasks.NUMBER]:
        return None
    listed = metadata.Companions(query.table).labels("task")
    numbers, texts = pa.array(listed, pa.int64()), pa.array(listed.values(), pa.string())

    def fill(read: pa.Table, rows: pa.Table) -> pa.Table:
        before = texts.take(pc.index_in(read[tasks.NUMBER], numbers))
        place = rows.column_names.index(tasks.TEXT)
        return rows.set_column(place, tasks.TEXT, pc.coalesce(rows[place], before))

    return fill


@contextlib.contextmanager
def _adding_columns(table: MultimodalTable, columns: pa.Schema) -> Iterator[MultimodalTable]:
    """Paimon changes a schema apart from any snapshot, so a failure takes the new columns back."""
    added = [name for name in columns.names if name not in table.raw_table.field_names]
    with storage_errors(f"Cannot add columns to {table.name}"):
        before = latest_snapshot(table)
        changed = with_columns(table.catalog, table.identifier, columns)
    try:
        yield changed
    except BaseException:
        with contextlib.suppress(PaimonVideoError), storage_errors("Cannot drop"):
            if added and latest_snapshot(table) == before:
                table.catalog.alter_table(
                    table.identifier, list(map(SchemaChange.drop_column, added))
                )
        raise


def _commit(table: MultimodalTable, query: Query, changes: Changes, finish: Finish | None) -> None:
    names = changes.values.column_names
    scan = PinnedScan(query, [ROW_ID, *names, *([tasks.NUMBER] if finish else [])])
    with storage_errors(f"Cannot change {table.name}"):
        messages = stage_update(scan, changes, finish)
        _note_edited_features(table, names, int(scan.snapshot_id or 0))
    if any(message.index_deletes for message in messages):
        logger.warning("An index on %s no longer covers the changed rows. Create it again.", names)
    # `stage_update` has dropped just the index files that are affected.
    unguarded = table.raw_table.copy({"global-index.column-update-action": "IGNORE"})
    target = MultimodalTable(table.catalog, table.identifier, unguarded)
    commit_staged(target, messages, lambda: kept_episode_note(table))


def _note_edited_features(table: MultimodalTable, names: list[str], snapshot: int) -> None:
    raw = table.raw_table
    known = metadata.edited_features(raw.table_schema.options)
    if new := {n: snapshot for n in names if metadata.feature_of(raw, n) and n not in known}:
        change = SchemaChange.set_option(metadata.EDITED_OPTION, json.dumps(known | new))
        table.catalog.alter_table(table.identifier, [change])
