"""Write rows and the videos that they show, and make them visible at once."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pyarrow as pa
from pypaimon.multimodal.table import MultimodalTable

from paimon_video.errors import DataError, StorageError
from paimon_video.storage.errors import storage_errors
from paimon_video.writing.destination import ensure_intact
from paimon_video.writing.files import VideoFile
from paimon_video.writing.lock import commit_lock


class Part(NamedTuple):
    """Rows in the table's schema, and the files that their video cells point into."""

    rows: pa.Table
    files: Iterable[VideoFile]


class _Videos:
    """pypaimon's reader factory and reader in one, serving each file with its index."""

    def __init__(self) -> None:
        self.files: dict[str, VideoFile] = {}

    def create(self, uri: str) -> "_Videos":
        return self

    def new_input_stream(self, uri: str) -> Any:
        return self.files[uri].open()


def _builder(table: Any) -> Any:
    return table.copy({"blob.copy-buffer-size": "4 mb"}).new_batch_write_builder()


def stage(table: Any, parts: Iterable[Part]) -> list[Any]:
    """Write the files, and return the messages that a commit makes visible."""
    messages: list[Any] = []
    try:
        for columns, alike in itertools.groupby(parts, _writable_columns):
            messages += _stage_columns(table, columns, alike)
    except BaseException:
        with contextlib.closing(_builder(table).new_commit()) as commit:
            commit.abort(messages)
        raise
    for file in (file for message in messages for file in message.new_files):
        if file.file_name.endswith((".video", ".blob")):
            # pypaimon numbers a second pack by its rows, and so above a later replace_video.
            file.min_sequence_number = file.max_sequence_number = 0
    return messages


def _writable_columns(part: Part) -> list[str]:
    """pypaimon writes a NULL vector as an empty one, which it cannot read. So leave those out."""
    names = []
    for name, values in zip(part.rows.column_names, part.rows.columns, strict=True):
        if not pa.types.is_fixed_size_list(values.type) or not values.null_count:
            names.append(name)
        elif values.null_count < len(values):
            raise DataError(
                f"The vector column {name!r} is NULL in only some rows of an episode, which "
                "pypaimon cannot store. Fill those rows, or leave the column out."
            )
    return names


def _stage_columns(table: Any, columns: list[str], parts: Iterable[Part]) -> list[Any]:
    videos, doing = _Videos(), f"Cannot write to {table.identifier.get_full_name()}"
    with storage_errors(doing):
        writer = _builder(table).new_write().with_blob_uri_reader_factory(videos)
        writer.with_write_type(columns)
    with contextlib.closing(writer):
        try:
            for part in parts:  # What the user's own iterator raises passes through unchanged.
                videos.files |= {file.path: file for file in part.files}
                with storage_errors(doing):
                    writer.write_arrow(part.rows.select(columns))
            with storage_errors(doing):
                return list(writer.prepare_commit())
        except BaseException:
            writer.abort()
            raise


def commit_staged(
    table: MultimodalTable, messages: list[Any], last_step: Callable[[], None]
) -> None:
    """Add all that was staged or none. No other import commits between `last_step` and that."""
    with (
        storage_errors(f"Cannot commit to {table.name}"),
        contextlib.closing(_builder(table.raw_table).new_commit()) as commit,
        contextlib.ExitStack() as held,
    ):
        try:
            held.enter_context(commit_lock(table.raw_table))
            ensure_intact(table, messages)
            last_step()
        except BaseException:
            commit.abort(messages)
            raise
        commit.commit(messages)  # Never aborted: a commit that raised may still have landed.


def latest_snapshot(table: MultimodalTable) -> int | None:
    snapshot = table.raw_table.snapshot_manager().get_latest_snapshot()
    return None if snapshot is None else int(snapshot.id)


def lost_race(table: MultimodalTable) -> StorageError:
    return StorageError(
        f"Another writer added episodes to {table.name} during this import, "
        "so nothing was imported. Run it again."
    )
