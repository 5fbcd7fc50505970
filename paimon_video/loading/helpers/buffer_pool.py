"""The trainer's shared memory: lent to a batch, and reused once nothing refers to that batch."""

import itertools
import os
import threading
import weakref
from collections import defaultdict, deque
from typing import Any

import torch

from paimon_video.decode.target import Shape
from paimon_video.loading.helpers.shared import SharedBuffer, SharedFile

_SMALLEST_SHARED = 64 << 10  # A process has only 65,530 mappings, so tiny batches are copied out.

_numbers = itertools.count()
_pools: "weakref.WeakSet[BufferPool]" = weakref.WeakSet()


class LentBuffer(SharedBuffer):
    """A buffer in the trainer's process."""

    def __init__(self, number: int, file: SharedFile, may_copy: bool) -> None:
        super().__init__(number, file)
        self._may_copy = may_copy
        self.is_handed_over = False

    def tensor(self, region: int, shape: Shape, dtype: str) -> torch.Tensor:
        array = self.array(region, shape, dtype)
        is_tiny = self._may_copy and array.nbytes < _SMALLEST_SHARED
        return torch.from_numpy(array.copy() if is_tiny else array)

    def hand_over(self) -> None:
        self.is_handed_over = True


class BufferPool:
    """A file that is *retired* loses its descriptor, and lives on only in the user's tensors."""

    def __init__(self) -> None:
        self.files: dict[int, SharedFile] = {}  # All that are not retired.
        self.spares = 0  # How many to keep for each use.
        self._lock = threading.Lock()
        self._free: defaultdict[Any, list[int]] = defaultdict(list)
        self._lent: dict[int, weakref.ref[LentBuffer]] = {}
        # Finalizers run at any moment and in any thread, so they only leave a note.
        self._returned: deque[tuple[Any, int]] = deque()
        self._exposed: set[int] = set()
        _pools.add(self)

    def lend(self, use: Any, is_final: bool) -> LentBuffer:
        """Return a buffer that last served the same `use`. The user gets one that `is_final`."""
        with self._lock:
            self._take_back()
            if free := self._free[use]:
                number = free.pop()
            else:
                self._retire_kept()
                number = next(_numbers)
                self.files[number] = SharedFile.create()
            buffer = LentBuffer(number, self.files[number], is_final)
            self._lent[number] = weakref.ref(buffer)
        weakref.finalize(buffer, self._returned.append, (use, number)).atexit = False
        return buffer

    def lent(self) -> list[LentBuffer]:
        with self._lock:
            return [buffer for ref in self._lent.values() if (buffer := ref())]

    def _take_back(self) -> None:
        while self._returned:
            use, number = self._returned.popleft()
            if self._lent.pop(number, None) is None:
                continue
            if number in self._exposed or len(self._free[use]) >= self.spares:
                self._retire(number)
            else:
                self._free[use].append(number)

    def _retire_kept(self) -> None:
        """Of the batches that the user keeps, only the latest may yet be reused."""
        lent = ((number, buffer()) for number, buffer in self._lent.items())
        kept = [number for number, buffer in lent if buffer and buffer.is_handed_over]
        for number in kept[: -max(self.spares, 2) * len(self._free)]:
            del self._lent[number]
            self._retire(number)

    def _retire(self, number: int) -> None:
        self._exposed.discard(number)
        self.files.pop(number).close()

    def expose(self) -> None:
        """Never reuse what is lent now: a forked child may hold these batches for longer."""
        self._exposed.update(list(self._lent))


def _before_fork() -> None:
    for pool in list(_pools):
        pool.expose()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
