"""Keep two imports from committing to one table at the same moment."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def commit_lock(table: Any) -> Iterator[None]:
    """Lock the folder of a local table. The lock ends with the process, however that ends."""
    folder = table.table_path.removeprefix("file:")
    if not os.path.isdir(folder):
        yield
        return
    handle = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)
