"""Keep two of our writers from committing to one table at the same moment."""

import contextlib
import fcntl
import functools
import logging
import os
import random
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from paimon_video.errors import StorageError
from paimon_video.storage.paths import is_local, normalized

_HEARTBEAT_SECONDS = 2.0
_SILENT_SECONDS = 30.0  # A claim that has not changed for this long belongs to a dead writer.
_PATIENCE_SECONDS = 900.0

logger = logging.getLogger("paimon_video")


def commit_lock(table: Any) -> contextlib.AbstractContextManager[None]:
    if table.catalog_environment.supports_version_management:  # The catalog orders commits.
        return contextlib.nullcontext()
    if is_local(table.table_path):
        return _folder_lock(normalized(table.table_path))
    _warn_once(table.table_path)
    return _claim(table.file_io, f"{table.table_path}/paimon-video-lock")


@functools.cache
def _warn_once(table_path: str) -> None:
    logger.warning(
        "%s is in a filesystem catalog on object storage, where concurrent commits can lose data. "
        "Our imports take turns, but let no other writer commit to it meanwhile.",
        table_path,
    )


@contextlib.contextmanager
def _folder_lock(folder: str) -> Iterator[None]:
    """It ends with the process, however that ends."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def _claim(file_io: Any, folder: str) -> Iterator[None]:
    """Write a claim, then list them. Of two writers, at least one sees the other and steps back."""
    name, done = uuid.uuid4().hex, threading.Event()
    own = f"{folder}/{name}"

    def beat() -> None:
        while not done.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                file_io.overwrite_file_utf8(own, "")

    heart = threading.Thread(target=beat, daemon=True)
    try:
        _wait_for_turn(file_io, folder, name)
        heart.start()
        yield
    finally:
        done.set()
        if heart.ident is not None:
            heart.join()
        file_io.delete_quietly(own)


def _wait_for_turn(file_io: Any, folder: str, name: str) -> None:
    began, first_seen = time.monotonic(), dict[tuple[str, Any], float]()
    while (now := time.monotonic()) < began + _PATIENCE_SECONDS:
        file_io.overwrite_file_utf8(f"{folder}/{name}", "")
        others = [claim for claim in file_io.list_status(folder) if claim.base_name != name]
        if not others:
            return
        file_io.delete_quietly(f"{folder}/{name}")
        for claim in others:  # By our own clock, since the server's may differ.
            if now - first_seen.setdefault((claim.base_name, claim.mtime), now) > _SILENT_SECONDS:
                file_io.delete_quietly(f"{folder}/{claim.base_name}")
        time.sleep(random.SystemRandom().uniform(0.05, 1))
    raise StorageError(f"Another writer has held {folder} for too long, so nothing was written.")
