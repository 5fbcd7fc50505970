"""State that belongs to one process."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class ProcessLocal(Generic[T]):
    """A value that is built on first use, and built anew after a fork or unpickling."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        # A child keeps its parent's value unused: closing it could close a shared connection.
        self._by_pid: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if (value := self._by_pid.get(pid)) is None:
            # No lock, which a fork could inherit held. Of two racing threads, the first wins.
            value = self._by_pid.setdefault(pid, self._build())
        return value

    def forget(self) -> None:
        self._by_pid.pop(os.getpid(), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLocal, (self._build,)
