"""What the pipeline asks of whoever runs its jobs, and the implementation in threads."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from paimon_video.decode.job import Job, Result
from paimon_video.decode.target import Buffer, Unit
from paimon_video.decode.worker import Holdings
from paimon_video.loading.buffers import Allocate, LocalBuffer, Recycler, pinned_tensor
from paimon_video.loading.reader import worker_for
from paimon_video.loading.source import Parts
from paimon_video.runtime.pool import ThreadPool
from paimon_video.runtime.threads import result_of

Wait = Callable[[], list[Result]]


class Run(Protocol):
    """One pass's use of a runner."""

    @property
    def speeds(self) -> Sequence[float]:
        """The relative speed of each worker."""

    def buffer(self, column: str, unit: Unit, device: str) -> Buffer: ...

    def decode(self, jobs: Mapping[int, list[Job]], memory: Sequence[int]) -> Wait:
        """Start each worker's jobs, within its bytes of `memory`."""

    def close(self) -> None:
        """Give up what is under way. The garbage collector may call this, from any thread."""


class Runner(Protocol):
    """Keeps decoders and memory from pass to pass."""

    def begin(self, pool: ThreadPool) -> Run:
        """Begin a pass, which has `pool` for work in this process."""

    def keep_buffers(self, count: int) -> None:
        """Keep memory for this many batches, in use or spare."""

    def totals(self) -> Counter[str]: ...

    def decoders_open(self) -> int: ...


class InThreads:
    """One worker in this process, whose tasks all threads share."""

    def __init__(self, parts: Parts, memory: int, pins: bool) -> None:
        self.worker = worker_for(parts.readers, memory)
        self._pins, self._spares = pins, 0
        self._recyclers: dict[str, Recycler] = {}

    def begin(self, pool: ThreadPool) -> Run:
        return _ThreadRun(self, pool)

    def buffer(self, column: str, unit: Unit, device: str) -> Buffer:
        if unit != "batch":
            return LocalBuffer(device=device)
        recycler = self._recyclers.setdefault(column, Recycler(self._spares))
        allocate: Allocate = pinned_tensor if self._pins else recycler
        return LocalBuffer(allocate, device)

    def keep_buffers(self, count: int) -> None:
        self._spares = count
        for recycler in self._recyclers.values():
            recycler.spares = count

    def totals(self) -> Counter[str]:
        return self.worker.totals()

    def decoders_open(self) -> int:
        return self.worker.pool.decoders_open


class _ThreadRun:
    speeds = (1.0,)

    def __init__(self, runner: InThreads, pool: ThreadPool) -> None:
        self._worker, self._pool = runner.worker, pool
        self._holdings = Holdings()
        self.buffer = runner.buffer

    def decode(self, jobs: Mapping[int, list[Job]], memory: Sequence[int]) -> Wait:
        worker, threads = self._worker, self._pool.threads
        worker.fit_in(memory[0])
        own = jobs.get(0, ())
        tasks = [task for job in own for task in worker.tasks(job, self._holdings, threads)]
        return partial(result_of, self._pool.submit(tasks))

    def close(self) -> None:
        self._holdings.close()
