"""Ranged reads from a table's storage, through a bounded set of open files."""

import os
import pickle
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from pypaimon.common.file_io import pread, supports_pread
from pypaimon.filesystem.local_file_io import LocalFileIO

from paimon_video.errors import NotFoundError, StorageError
from paimon_video.table.location import storage_errors


@dataclass
class _OpenFile:
    stream: Any
    users: int = 0


class Files:
    """One process's access to storage. Safe to share between threads.

    At most `max_open` files stay open; a thread that is reading keeps its own beyond that.
    """

    def __init__(self, pickled_file_io: bytes, max_open: int) -> None:
        # An S3 client inherited through a fork returns wrong bytes, so each process makes one.
        self.file_io = pickle.loads(pickled_file_io)
        self._max_open = max_open
        self._open: OrderedDict[str, _OpenFile] = OrderedDict()
        self._lock = threading.Lock()
        self._versions: dict[str, tuple[Any, ...]] = {}
        self.requests = self.bytes_read = 0

    def version(self, uri: str) -> tuple[Any, ...]:
        """Return what changes when the file is rewritten, as this process first saw it."""
        if uri not in self._versions:
            with storage_errors(f"Cannot read {uri}"):
                status = self.file_io.get_file_status(uri)
                version: tuple[Any, ...] = status.size, str(status.mtime)
                if isinstance(self.file_io, LocalFileIO):  # A copy can keep size and mtime.
                    local = os.stat(status.path)
                    version += local.st_ino, local.st_ctime_ns
            self._versions.setdefault(uri, version)
        return self._versions[uri]

    def size(self, uri: str) -> int:
        with storage_errors(f"Cannot read {uri}"):
            return int(self.file_io.get_file_size(uri))

    def read(self, uri: str, offset: int, length: int) -> bytes:
        try:
            data = self._read(uri, offset, length)
        except FileNotFoundError as error:
            raise NotFoundError(
                f"The file {uri} is missing. If its snapshot has expired, read a tag instead."
            ) from error
        except Exception as error:
            raise StorageError(f"Cannot read {uri}: {error}") from error
        if len(data) != length:
            raise StorageError(
                f"The file {uri} is cut short: it ends before byte {offset + length}."
            )
        return data

    def _read(self, uri: str, offset: int, length: int) -> bytes:
        file = self._borrow(uri)
        try:
            if supports_pread(file.stream):
                return bytes(pread(file.stream, length, offset))
            return bytes(self.file_io.read_file_range(uri, offset, length))
        finally:
            with self._lock:
                file.users -= 1
                self.requests += 1
                self.bytes_read += length
                self._close_surplus()

    def _borrow(self, uri: str) -> _OpenFile:
        with self._lock:
            if file := self._open.get(uri):
                self._open.move_to_end(uri)
                file.users += 1
                return file
        opened = _OpenFile(self.file_io.new_input_stream(uri))  # May be slow, so unlocked.
        with self._lock:
            file = self._open.setdefault(uri, opened)
            file.users += 1
        if file is not opened:
            opened.stream.close()
        return file

    def _close_surplus(self) -> None:
        if (surplus := len(self._open) - self._max_open) > 0:
            for uri in [uri for uri, file in self._open.items() if not file.users][:surplus]:
                self._open.pop(uri).stream.close()

    def __del__(self) -> None:
        for file in getattr(self, "_open", {}).values():
            file.stream.close()
