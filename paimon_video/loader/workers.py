"""The threads that fill batches."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from paimon_video.process import stop_when
from paimon_video.reader.request import Task

_MOST_DEFAULT_THREADS = 32


def default_threads() -> int:
    """Return this rank's share of the cores that the process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min((cores or 1) // ranks_here, _MOST_DEFAULT_THREADS))


class _Job:
    """Tasks and a last step, which the thread that ends the last task goes on to."""

    def __init__(self, tasks: int, finish: Callable[[], Any]) -> None:
        self.future: Future[Any] = Future()
        self._finish = finish
        self._left = tasks
        self._error: BaseException | None = None
        self._lock = threading.Lock()

    def run(self, task: Task) -> None:
        try:
            if self._error is None:
                task()
        except BaseException as error:
            self._error = self._error or error
        with self._lock:
            self._left -= 1
            if self._left:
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
        self._stop = threading.Event()
        self._executor = ThreadPoolExecutor(threads, "paimon-video", stop_when, (self._stop,))

    def submit(self, tasks: Sequence[Task], finish: Callable[[], Any]) -> Future[Any]:
        tasks = tasks or [lambda: None]
        job = _Job(len(tasks), finish)
        for task in tasks:
            self._executor.submit(job.run, task)
        return job.future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._executor.shutdown(wait=False, cancel_futures=True)
        # The garbage collector may close an abandoned iterator from one of these very threads.
        if not threading.current_thread().name.startswith("paimon-video"):
            self._executor.shutdown()
