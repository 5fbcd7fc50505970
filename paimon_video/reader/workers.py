"""The threads that fill batches."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from paimon_video import checks
from paimon_video.process import on_a_core, stop_if_asked, stop_when
from paimon_video.reader.request import Task

_MOST_DEFAULT_THREADS = 32
_LEAST_FETCHING = 20


def thread_count(threads: int | None) -> int:
    """Return `threads`, by default this rank's share of the cores that the process may use."""
    if threads is not None:
        return checks.integer(threads, "threads")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min((cores or 1) // ranks_here, _MOST_DEFAULT_THREADS))


class _Job:
    """Tasks that several threads take in turn. The last thread to leave does the last step."""

    def __init__(
        self,
        tasks: Sequence[Task],
        threads: int,
        finish: Callable[[], Any],
        cores: threading.Semaphore | None,
    ) -> None:
        self._cores = cores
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
            with on_a_core(self._cores):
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
    """Runs jobs in the order they came. Leaving the `with` block ends every thread.

    For `remote` storage, further threads fetch bytes ahead. At most `cores` decode at a time.
    """

    def __init__(self, cores: int, remote: bool = False) -> None:
        self.threads = cores + remote * max(_LEAST_FETCHING, 3 * cores)
        self._cores = threading.Semaphore(cores) if remote else None
        self._stop = threading.Event()
        self._executor = ThreadPoolExecutor(self.threads, "paimon-video", stop_when, (self._stop,))

    def submit(self, tasks: Sequence[Task], finish: Callable[[], Any]) -> Future[Any]:
        threads = max(1, min(self.threads, len(tasks)))
        job = _Job(tasks, threads, finish, self._cores)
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


def run_now(tasks: Callable[[int], Iterable[Task]], remote: bool) -> None:
    """Do one read on one core. `tasks` takes the number of pieces to split it into."""
    if not remote:
        for task in tasks(1):
            task()
        return
    with Workers(1, remote) as workers:
        workers.submit(list(tasks(workers.threads)), lambda: None).result()
