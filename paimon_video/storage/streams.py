"""Open a file for ranged reads on local disk."""

import os
import stat
import weakref
from typing import Any, Protocol

from paimon_video.errors import StorageError
from paimon_video.storage.paths import normalized


class Stream(Protocol):
    size: int
    version: tuple[Any, ...]  # Changes when the file is rewritten.

    def read(self, offset: int, length: int) -> bytes: ...

    def close(self) -> None: ...


class LocalStream:
    def __init__(self, uri: str) -> None:
        self._handle = os.open(normalized(uri), os.O_RDONLY | os.O_NONBLOCK)  # A pipe would block.
        self._close = weakref.finalize(self, os.close, self._handle)
        self._close.atexit = False
        status = os.fstat(self._handle)
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise StorageError(f"Cannot read {uri}: it is no regular file.")
        self.size = status.st_size
        # A copy can keep the size and the time of modification.
        self.version: tuple[Any, ...] = (
            self.size,
            status.st_mtime_ns,
            status.st_ino,
            status.st_ctime_ns,
        )

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._handle, length, offset)

    def close(self) -> None:
        self._close()
