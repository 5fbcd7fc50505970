"""Runs jobs in a helper process for each core."""

import copy
import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import cloudpickle
import numpy as np

from paimon_video.decode.job import Job, Result
from paimon_video.decode.target import Buffer, Unit
from paimon_video.decode.videos import TABLE_BYTES
from paimon_video.errors import ArgumentError, BackendError
from paimon_video.loading.functions import Functions
from paimon_video.loading.helpers import samples as packing
from paimon_video.loading.helpers.buffer_pool import BufferPool
from paimon_video.loading.helpers.helper import Helper, Team, Ticket
from paimon_video.loading.helpers.messages import Calling, Decoding, Passes, Setup
from paimon_video.loading.helpers.shared import BUFFERS, SharedBuffer, SharedFile
from paimon_video.loading.reader import worker_columns
from paimon_video.loading.runner import Run, Wait
from paimon_video.loading.source import Parts
from paimon_video.loading.source_read import Apply
from paimon_video.runtime.pool import ThreadPool
from paimon_video.sampling.draws import Keys

_LEAST_TABLE_BYTES = 8 << 20


class InHelpers:
    """The helpers end when nothing refers to this any more."""

    def __init__(self, parts: Parts, count: int, memory: int) -> None:
        if sys.platform != "linux":
            raise BackendError("Helper processes need Linux. Pass processes=False.")
        table_bytes = min(max(memory // count // 4, _LEAST_TABLE_BYTES), TABLE_BYTES)
        readers = parts.readers
        setups = [reader.setup for reader in readers]
        setup = Setup(setups, worker_columns(readers), parts.is_remote, table_bytes)
        try:
            passes = Passes(SharedFile.create())
            self.team = Team(setup, passes, BufferPool(), [reader.sources() for reader in readers])
            self.helpers = [Helper(self.team) for _ in range(count)]
        except OSError as error:
            raise BackendError(
                f"Cannot start helper processes: {error}. Pass processes=False."
            ) from error
        for helper in self.helpers:
            helper.greet()

    def begin(self, pool: ThreadPool) -> Run:
        for helper in self.helpers:
            helper.wait_for_ended_passes()
        return _HelperRun(self.team, self.helpers)

    def keep_buffers(self, count: int) -> None:
        self.team.buffers.spares = count

    def totals(self) -> Counter[str]:
        own = [sources.files for sources in self.team.sources]
        here = Counter(
            read_requests=sum(f.requests for f in own), bytes_read=sum(f.bytes_read for f in own)
        )
        return sum((helper.counts for helper in self.helpers), here)

    def decoders_open(self) -> int:
        return sum(helper.decoders_open for helper in self.helpers)

    @staticmethod
    def functions_of(run: Run, functions: list[Functions]) -> Apply:
        """Return what runs the user's functions in the helpers, as they are now."""
        try:
            pickled = cloudpickle.dumps(functions)
        except Exception as error:
            raise ArgumentError(
                f"column_transforms and adapter cannot be sent to helper processes: {error}. "
                "Pass transforms='threads'."
            ) from error
        return partial(cast(_HelperRun, run).call, pickled)


class _HelperRun:
    def __init__(self, team: Team, helpers: list[Helper]) -> None:
        self._team, self._helpers = team, helpers
        self._pass = team.passes.begin()
        self._calls = itertools.count()

    @property
    def speeds(self) -> Sequence[float]:
        speeds = [helper.speed for helper in self._helpers]
        fastest = max(filter(None, speeds), default=1.0)
        # A helper that got no work could never show that it has become fast again.
        return [max(speed or fastest, fastest / 8) for speed in speeds]

    def buffer(self, column: str, unit: Unit, device: str) -> Buffer:
        return self._team.buffers.lend(column, is_final=unit == "batch")

    def decode(self, jobs: Mapping[int, list[Job]], memory: Sequence[int]) -> Wait:
        sent = []
        for worker, own in jobs.items():
            buffers = [cast(SharedBuffer, buffer) for job in own for buffer in job.target.buffers]
            ticket = Ticket(self._pass, Decoding(own, memory[worker]), buffers)
            self._helpers[worker].submit(ticket)
            sent.append((self._helpers[worker], ticket))

        def wait() -> list[Result]:
            return [result for answer in _answers(sent) for result in answer]

        return wait

    def call(
        self, functions: bytes, source: int, samples: list[dict[str, Any]], keys: Keys
    ) -> list[Any]:
        """Give each helper a share of the samples, and return the results in their order."""
        out, seeds, sent = self._team.buffers.lend(Calling, is_final=False), keys.seeds(), []
        lent, count = self._team.buffers.lent(), len(self._helpers)
        parts = np.array_split(np.arange(len(samples)), min(count, len(samples)))
        first = next(self._calls) * len(parts)  # Small batches go to other helpers each time.
        for region, part in enumerate(parts):
            own = slice(part[0], part[-1] + 1)
            packed, used = packing.pack(samples[own], lent)
            buffers = [out, *(BUFFERS[number] for number in used)]
            calling = Calling(source, packed, seeds[own], out.number, region)
            helper = self._helpers[(first + region) % count]
            helper.submit(ticket := Ticket(self._pass, calling, buffers, functions))
            sent.append((helper, ticket))
        del lent
        results = [result for answer in _answers(sent) for result in pickle.loads(answer)]
        out.hand_over()
        return results

    def close(self) -> None:
        self._team.passes.end(self._pass)


def _answers(sent: list[tuple[Helper, Ticket]]) -> list[Any]:
    for helper, ticket in sent:
        helper.wait(ticket)
        if isinstance(ticket.answer, BaseException):
            # A copy, or the ticket and the traceback would keep each other, and the helpers, alive.
            raise copy.copy(ticket.answer)
    return [ticket.answer for _, ticket in sent]
