"""Map a function over items in threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypeVar

from paimon_video.runtime.progress import with_progress
from paimon_video.runtime.threads import stop_when

T = TypeVar("T")

_MOST_PENDING = 1024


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
        return list(with_progress(_in_order(executor, work, items), label, len(items)))
    finally:
        stop.set()  # Or Ctrl-C would wait for a long video to be decoded.
        executor.shutdown(cancel_futures=True)


def _in_order(
    executor: ThreadPoolExecutor, work: Callable[[Any], T], items: Sequence[Any]
) -> Iterator[T]:
    """Like `executor.map`, which would make a future for each of a million items at once."""
    pending: deque[Future[T]] = deque()
    for item in items:
        pending.append(executor.submit(work, item))
        if len(pending) > _MOST_PENDING:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
