"""State that belongs to one process or one thread."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_thread = threading.local()


class ProcessLocal(Generic[T]):
    """A value that is built on first use, and built anew after a fork or unpickling."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        # A child keeps its parent's value unused: closing it could close a shared connection.
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._by_pid:
            # No lock, which a fork could inherit held. Of two racing threads, the first wins.
            self._by_pid.setdefault(pid, self._build())
        return self._by_pid[pid]

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._build,)


def stop_when(event: threading.Event) -> None:
    """Have `stop_if_asked` raise in this thread once `event` is set."""
    _thread.stop = event


def stop_if_asked() -> None:
    """Called between steps of long work, so that a loader that is closed ends promptly."""
    event = getattr(_thread, "stop", None)
    if event is not None and event.is_set():
        raise CancelledError
