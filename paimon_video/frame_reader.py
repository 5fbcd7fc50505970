"""Frames by episode and number: single look-ups, and many videos in lockstep."""

import logging
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal

import numpy as np
import torch

from paimon_video import checks
from paimon_video.cache.store import FrameCache
from paimon_video.decode.engine import Engine, Next
from paimon_video.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from paimon_video.reader.columns import DECODER_MEMORY, MAX_OPEN_FILES, DecodedColumns
from paimon_video.reader.memory import Allocate, Recycler
from paimon_video.reader.request import FrameRequest, Task
from paimon_video.reader.values import read_values
from paimon_video.reader.workers import Workers, run_now, thread_count
from paimon_video.table.cells import Int64s
from paimon_video.table.location import Options
from paimon_video.table.paths import AllowedPaths
from paimon_video.table.query import Query, Source
from paimon_video.table.selection import GROUP_KEY, ORDER_KEY, DecodeArgument, select

logger = logging.getLogger("paimon_video")

Columns = str | Iterable[str] | None


class _Rows:
    """One read of some rows. Run all `tasks`, then call `result`."""

    def __init__(
        self,
        decoded: DecodedColumns,
        columns: list[str],
        positions: Int64s,
        allocate: Allocate | None = None,
    ) -> None:
        self._decoded, self._columns, self._positions = decoded, columns, positions[None]
        self._requests = {
            name: FrameRequest(decoded, name, self._positions, "batch", allocate=allocate)
            for name in columns
            if name in decoded.options
        }

    def tasks(self, engine: Engine, after: Next, pieces: int = 1) -> list[Task]:
        return [task for r in self._requests.values() for task in r.tasks(engine, after, pieces)]

    def result(self) -> dict[str, Any]:
        result = {}
        for name in self._columns:
            if name not in self._requests:
                result[name] = read_values(self._decoded.index, name, self._positions, "batch")[0]
                continue
            result[name] = self._requests[name].result()[0]
            if self._decoded.masking:
                result[f"{name}_is_bad"] = torch.from_numpy(self._requests[name].is_bad[0])
        return result


def read_rows(decoded: DecodedColumns, columns: list[str], positions: Int64s) -> dict[str, Any]:
    rows = _Rows(decoded, columns, positions)
    run_now(partial(rows.tasks, decoded.engine.get(), Next()), decoded.index.is_remote)
    return rows.result()


class FrameReader:
    """Looks up frames in one snapshot of a table. Threads may share it, and it pickles.

    The arguments mean what they do for `ContiguousWindowDataset`. Gaps in an episode are allowed.
    """

    def __init__(
        self,
        source: Source,
        *,
        group_key: str = GROUP_KEY,
        order_key: str = ORDER_KEY,
        decode: DecodeArgument = None,
        expand: str | None = None,
        cache: FrameCache | None = None,
        on_error: Literal["raise", "mask"] = "raise",
        columns: Columns = None,
        allowed_paths: AllowedPaths = None,
        options: Options = None,
        decoder_memory: int = DECODER_MEMORY,
        max_open_files: int = MAX_OPEN_FILES,
    ) -> None:
        query = Query.of(source, options)
        selection = select(query, columns, group_key, order_key, decode, expand, allowed_paths)
        self._decoded = DecodedColumns(
            selection, "split", on_error, cache, decoder_memory, max_open_files
        )
        self._index = self._decoded.index
        self.columns, self.snapshot_id = selection.columns, self._index.snapshot_id
        self._runs: dict[Any, slice] = {}  # The unbroken sequences of each episode.
        for number, key in enumerate(self._index.sequences.keys.to_pylist()):
            self._runs[key] = slice(self._runs.get(key, slice(number, 0)).start, number + 1)

    @property
    def episodes(self) -> list[Any]:
        """The values of `group_key`, sorted."""
        return list(self._runs)

    def frames(self, episode: Any) -> Int64s:
        """Return the episode's values of `order_key`, sorted."""
        firsts, lengths, _ = self._sequences(episode)
        return np.concatenate([np.arange(a, a + n) for a, n in zip(firsts, lengths, strict=True)])

    def read(self, episode: Any, frames: Iterable[int], columns: Columns = None) -> dict[str, Any]:
        """Return `{column: [len(frames), ...]}`. `frames` may be in any order, and may repeat."""
        numbers = [checks.as_integer(frame) for frame in checks.items(frames, "frames")]
        if None in numbers:
            raise ArgumentTypeError(f"frames must be a list of integers, not {frames!r}.")
        if not numbers:
            some = self.read(episode, self._sequences(episode)[0][:1], columns)
            return {name: values[:0] for name, values in some.items()}
        positions = self._positions(
            episode, np.array(numbers).clip(-(2**62), 2**62).astype(np.int64)
        )
        return read_rows(self._decoded, self._chosen(columns), positions)

    def stream(
        self,
        episodes: Iterable[Any] | None = None,
        columns: Columns = None,
        *,
        start: int = 0,
        stop: int | None = None,
        step: int = 1,
        threads: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield `{column: [len(episodes), ...]}` for each time step.

        Time steps are the values of `order_key` in `range(start, stop, step)`.
        Only the span that all the episodes share is read, so the shortest one ends the stream.
        """
        chosen = self.episodes if episodes is None else checks.items(episodes, "episodes")
        if not chosen:
            raise ArgumentError("episodes is empty, so there is nothing to stream.")
        times = self._shared_times(chosen, start, stop, step)
        for episode in chosen:  # A gap is reported now, not an hour into the stream.
            if len(self._sequences(episode)[0]) > 1:
                self._positions(episode, np.array(times))
        return self._stream(chosen, self._chosen(columns), times, thread_count(threads))

    def _stream(
        self, episodes: list[Any], columns: list[str], times: range, threads: int
    ) -> Iterator[dict[str, Any]]:
        # Its own pool without a limit: every stream must keep its decoder.
        engine = Engine(self._decoded.videos.get(), sys.maxsize)
        allocate = Recycler(spares=len(self._decoded.options))
        steps = self._steps(episodes, times)
        with Workers(threads, self._index.is_remote) as workers:

            def submit() -> Future[Any] | None:
                if (positions := next(steps, None)) is None:
                    return None
                rows = _Rows(self._decoded, columns, positions, allocate)
                return workers.submit(rows.tasks(engine, Next(True), workers.threads), rows.result)

            # One step at a time, or two threads would want the same decoder.
            pending = submit()
            while pending is not None:
                result = pending.result()
                pending = submit()
                yield result

    def _steps(self, episodes: list[Any], times: range) -> Iterator[Int64s]:
        for first in range(0, len(times), 256):
            part = np.array(times[first : first + 256])
            yield from np.stack([self._positions(episode, part) for episode in episodes], axis=1)

    def _shared_times(self, episodes: list[Any], start: int, stop: int | None, step: int) -> range:
        start, step = checks.integer(start, "start", -(2**62)), checks.integer(step, "step")
        spans = [self._sequences(episode) for episode in episodes]
        first = max(int(firsts[0]) for firsts, _, _ in spans)
        ends = [int(firsts[-1] + lengths[-1]) for firsts, lengths, _ in spans]
        wanted_end = max(ends) if stop is None else checks.integer(stop, "stop", start)
        start += max(0, -((start - first) // step)) * step
        times = range(start, min(*ends, wanted_end), step)
        if not times and stop != start:
            raise OutOfRangeError(
                f"There is nothing to stream from {self._index.name}: {self._index.order_key} "
                f"runs from {first} to {min(ends) - 1} in all of these episodes."
            )
        if min(ends) < min(max(ends), wanted_end):
            logger.warning(
                "The stream ends with the shortest episode, %r, after %s %d; others go on to %d.",
                *(
                    episodes[ends.index(min(ends))],
                    self._index.order_key,
                    min(ends) - 1,
                    max(ends) - 1,
                ),
            )
        return times

    def _chosen(self, columns: Columns) -> list[str]:
        names = self.columns if columns is None else columns
        return checks.column_list(names, self.columns, "columns", "the reader's columns")

    def _sequences(self, episode: Any) -> tuple[Int64s, Int64s, Int64s]:
        key = episode.tolist() if isinstance(episode, torch.Tensor) else episode
        try:
            runs = self._runs[key]
        except (KeyError, TypeError):
            index = self._index
            raise OutOfRangeError(f"{index.name} has no {index.group_key} {key!r}.") from None
        sequences = self._index.sequences
        return sequences.first_orders[runs], sequences.lengths[runs], sequences.starts[runs]

    def _positions(self, episode: Any, frames: Int64s) -> Int64s:
        firsts, lengths, starts = self._sequences(episode)
        run = np.searchsorted(firsts, frames, side="right") - 1
        steps = frames - firsts[run]
        if (missing := (run < 0) | (steps >= lengths[run])).any():
            index = self._index
            raise OutOfRangeError(
                f"{index.group_key} {episode!r} of {index.name} has no {index.order_key} "
                f"{frames[missing][0]}. It runs from {firsts[0]} to {firsts[-1] + lengths[-1] - 1}"
                f"{', with gaps' if len(firsts) > 1 else ''}."
            )
        positions: Int64s = starts[run] + steps
        return positions
