"""Counters that threads share."""

import threading
from collections import Counter


class Counts:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, name: str, amount: int) -> None:
        with self._lock:
            self._counts[name] += amount

    def totals(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()
