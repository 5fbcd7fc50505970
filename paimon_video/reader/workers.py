"""The threads that fill batches."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from paimon_video import checks
from paimon_video.process import stop_if_asked, stop_when
from paimon_video.reader.request import Task

_MOST_DEFAULT_THREADS = 32


def thread_count(threads: int | None) -> int:
    """Return `threads`, by default this rank's share of the cores that the process may use."""
    if threads is not None:
        return checks.integer(threads, "threads")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min((cores or 1) // ranks_here, _MOST_DEFAULT_THREADS))


class _Job:
    """Tasks that several threads take in turn. The last thread to leave does the last step."""

    def __init__(self, tasks: Sequence[Task], threads: int, finish: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._tasks = deque(tasks)
        self._finish = finish
        self._working = threads
        self._error: BaseException | None = None
        self._lock = threading.Lock()

    def _take(self) -> Task | None:
        with self._lock:
            return self._tasks.popleft() if self._tasks and self._error is None else None

    def work(self) -> None:
        try:
            while task := self._take():
                stop_if_asked()
                task()
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self._working -= 1
            if self._working:
                return
        try:
            if self._error is not None:
                raise self._error
            self.future.set_result(self._finish())
        except BaseException as error:
            self.future.set_exception(error)


class Workers:
    """Runs jobs in the order they came. Leaving the `with` block ends every thread."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._stop = threading.Event()
        self._executor = ThreadPoolExecutor(threads, "paimon-video", stop_when, (self._stop,))

    def submit(self, tasks: Sequence[Task], finish: Callable[[], Any]) -> Future[Any]:
        threads = max(1, min(self._threads, len(tasks)))
        job = _Job(tasks, threads, finish)
        for _ in range(threads):
            self._executor.submit(job.work)
        return job.future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
        # The garbage collector may close an abandoned iterator from one of these very threads.
        if not threading.current_thread().name.startswith("paimon-video"):
            self._executor.shutdown()
