"""Make staged files visible, all at once."""

import contextlib
from collections.abc import Callable
from typing import Any

from pypaimon.multimodal.table import MultimodalTable

from paimon_video.errors import StorageError
from paimon_video.storage.errors import storage_errors
from paimon_video.writing.destination import ensure_intact
from paimon_video.writing.lock import commit_lock

Properties = dict[str, str]


def commit_staged(
    table: MultimodalTable, messages: list[Any], last_step: Callable[[], Properties | None]
) -> None:
    """Add all that was staged or none. No other import commits between `last_step` and that.

    `last_step` may return properties for the snapshot.
    """
    with (
        storage_errors(f"Cannot commit to {table.name}"),
        contextlib.closing(table.raw_table.new_batch_write_builder().new_commit()) as commit,
        contextlib.ExitStack() as held,
    ):
        try:
            held.enter_context(commit_lock(table.raw_table))
            ensure_intact(table, messages)
            properties = last_step()
        except BaseException:
            commit.abort(messages)
            raise
        # Never aborted: a commit that raised may still have landed.
        commit.commit(messages, snapshot_properties=properties)


def latest_snapshot(table: MultimodalTable) -> int | None:
    snapshot = table.raw_table.snapshot_manager().get_latest_snapshot()
    return None if snapshot is None else int(snapshot.id)


def lost_race(table: MultimodalTable) -> StorageError:
    return StorageError(
        f"Another writer added episodes to {table.name} during this import, "
        "so nothing was imported. Run it again."
    )
