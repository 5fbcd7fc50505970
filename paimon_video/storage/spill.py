"""A temporary file for what is too large to keep in memory."""

import os
import tempfile
import uuid
import weakref
from typing import Any

from paimon_video.errors import StorageError
from paimon_video.storage.errors import storage_errors

DOING = "Cannot keep the table's large columns in TMPDIR"


class Spill:
    """It has no name in any folder, so it goes with its last user, however that process ends.

    An unpickled copy opens it through the process that pickled it. If that cannot be done, as on
    another machine, the copy `is_lost`.
    """

    def __init__(self, suffix: str) -> None:
        with storage_errors(DOING):
            self._handle, path = tempfile.mkstemp(suffix, f"paimon-video-{uuid.uuid4().hex}-")
            weakref.finalize(self, os.close, self._handle)
            os.remove(path)
        self._name = os.path.basename(path)
        self.size = 0
        self.is_lost = False

    @property
    def path(self) -> str:
        """A path that opens it, in this process."""
        return f"/dev/fd/{self._handle}"

    def append(self, data: Any) -> None:
        with storage_errors(DOING), open(self._handle, "ab", closefd=False) as file:
            self.size += file.write(data)

    def read(self, offset: int, length: int) -> bytes:
        if self.is_lost:
            raise StorageError(
                "This process cannot open the temporary copy of the table's BINARY column. "
                "Pass processes=False."
            )
        return os.pread(self._handle, length, offset)

    def __getstate__(self) -> tuple[str, str, int]:
        return f"/proc/{os.getpid()}/fd/{self._handle}", self._name, self.size

    def __setstate__(self, state: tuple[str, str, int]) -> None:
        link, self._name, self.size = state
        self._handle, self.is_lost = -1, True
        try:
            # By now the number may stand for anything, so look before opening it, and after.
            if self._name in os.readlink(link):
                self._handle = os.open(link, os.O_RDONLY | os.O_NONBLOCK)
                weakref.finalize(self, os.close, self._handle)
                self.is_lost = self._name not in os.readlink(f"/proc/self/fd/{self._handle}")
        except OSError:
            pass
