"""Locks between processes. The system frees one when its holder ends, however that happens."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any


@contextlib.contextmanager
def locked(file: IO[Any], wait: bool = True) -> Iterator[None]:
    """Hold an open file's lock. Raise an OSError if it is taken and we may not `wait`."""
    import portalocker  # Most helper processes never need it.

    try:
        portalocker.lock(file, portalocker.LOCK_EX | (0 if wait else portalocker.LOCK_NB))
    except portalocker.LockException as error:
        raise OSError(f"Cannot lock {file.name}: {error}") from error
    try:
        yield
    finally:
        portalocker.unlock(file)  # Closing would not do: a forked child may hold it open.


@contextlib.contextmanager
def locked_path(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold the lock of a file that is created if need be, and stays."""
    # Reading is enough, so users who share a folder can lock each other's files.
    flags = os.O_CREAT | (os.O_RDWR if os.access(path, os.W_OK) or not path.exists() else 0)
    with open(os.open(path, flags, 0o666), "rb", buffering=0) as file, locked(file, wait):
        yield
