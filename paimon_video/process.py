"""State that belongs to one process or one thread."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Generic, Literal, TypeVar

from tqdm.auto import tqdm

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


@contextlib.contextmanager
def on_a_core(cores: threading.Semaphore | None) -> Iterator[None]:
    """Hold one of `cores`, except while `waiting`."""
    with cores or contextlib.nullcontext():
        _thread.cores = cores
        try:
            yield
        finally:
            _thread.cores = None


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Let another thread have this one's core. Use it around the network, and around any lock
    that a thread may hold while it uses the network, or the two could wait for each other.
    """
    cores, _thread.cores = getattr(_thread, "cores", None), None
    if cores:
        cores.release()
    try:
        yield
    finally:
        if cores:
            cores.acquire()
        _thread.cores = cores


def in_threads(
    work: Callable[[Any], T],
    items: Sequence[Any],
    threads: int | None = None,
    label: str | Literal[False] = False,
) -> list[T]:
    """Return the result for each item, by default on every core. A `label` shows progress."""
    stop = threading.Event()
    executor = ThreadPoolExecutor(threads or min(os.cpu_count() or 1, 16), "", stop_when, (stop,))
    try:
        return list(with_progress(executor.map(work, items), label, len(items)))
    finally:
        stop.set()  # Or Ctrl-C would wait for a long video to be decoded.
        executor.shutdown(cancel_futures=True)


def with_progress(
    items: Iterable[T], label: str | Literal[False], total: int | None = None
) -> Iterator[T]:
    """Show a bar while `items` are taken, if there is a `label`."""
    # Even a disabled bar would start tqdm's monitor thread.
    yield from tqdm(items, label, total, leave=False) if label else items
