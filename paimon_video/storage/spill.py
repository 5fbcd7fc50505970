"""A temporary file for what is too large to keep in memory."""

import contextlib
import os
import tempfile
import weakref
from typing import Any

from paimon_video.storage.errors import storage_errors

DOING = "Cannot keep the table's large columns in TMPDIR"


class Spill:
    """Removed when its first owner is gone. Copies that are open by then go on working."""

    def __init__(self, suffix: str) -> None:
        with storage_errors(DOING):
            self._handle, self.path = tempfile.mkstemp(suffix, "paimon-video-")
        self.size = 0
        self.is_lost = False
        weakref.finalize(self, _close, self._handle, self.path, os.getpid())

    def append(self, data: Any) -> None:
        with storage_errors(DOING), open(self._handle, "ab", closefd=False) as file:
            self.size += file.write(data)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._handle, length, offset)

    def __getstate__(self) -> tuple[str, int]:
        return self.path, self.size

    def __setstate__(self, state: tuple[str, int]) -> None:
        self.path, self.size = state
        try:
            self._handle, self.is_lost = os.open(self.path, os.O_RDONLY), False
            weakref.finalize(self, os.close, self._handle)
        except FileNotFoundError:  # Its owner is gone, or is on another machine.
            self.is_lost = True


def _close(handle: int, path: str, owner: int) -> None:
    os.close(handle)
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(path)
