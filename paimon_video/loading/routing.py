"""Which worker decodes what. Each order of samples has its own way to keep decoders busy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from paimon_video.arrays import Int64s, concatenated_ranges
from paimon_video.decode.job import NO_STRETCH
from paimon_video.loading.source import SampleSource
from paimon_video.sampling.lanes import spans_of
from paimon_video.sampling.samples import Samples
from paimon_video.storage.encoded import NULL

_GOLDEN = 0.6180339887498949  # Its multiples spread evenly over [0, 1).
_SLOTS_AT_ONCE = 1 << 15


class Route(NamedTuple):
    """Who decodes the `[samples, T]` slots of one column, and what follows them. See `Job`.

    A stretch belongs to the worker whose number is its own, modulo the number of workers.
    """

    owners: Int64s | int = 0
    stretches: Int64s | int = NO_STRETCH
    follows: bool | None = None
    overlap: int = 0
    ending: frozenset[int] = frozenset()
    upcoming: Int64s | None = None


class Router(Protocol):
    def loads(self, workers: int) -> Sequence[float]:
        """Return each worker's relative need of memory, after the latest `routes`."""
        return [1] * workers

    def routes(self, indices: Int64s, speeds: Sequence[float]) -> Mapping[str, Route]:
        """Route each decoded column of a pass's next samples, given each worker's speed."""


def going_on(samples: Samples, column: str) -> Route:
    """Return the route of samples that the next ones go on from."""
    span = max(samples.offsets[column]) - min(samples.offsets[column]) + 1
    return Route(follows=True, overlap=max(span - samples.stride, 0))


class Scattered(Router):
    """For a uniform shuffle. Each worker gets a share of every read that suits its speed.

    Shares are ranges of the sorted samples, so a worker mostly meets the videos it has open.
    """

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns, self._reads = columns, 0

    def routes(self, indices: Int64s, speeds: Sequence[float]) -> Mapping[str, Route]:
        self._reads += 1
        ends = np.cumsum(speeds)
        # The shift lets every worker have its turn when there are fewer samples than workers.
        places = indices.argsort().argsort() + self._reads * _GOLDEN % 1
        owners = ends[:-1].searchsorted(places * (ends[-1] / len(indices)), "right")
        return dict.fromkeys(self._columns, Route(owners[:, None]))


class InOrder(Router):
    """For no shuffle. Sequences are cut into stretches of `length` samples, dealt out in turn."""

    def __init__(self, source: SampleSource, length: int) -> None:
        counts = source.samples.counts
        self._ends, self._length = np.cumsum(counts), length
        self._firsts = self._ends - counts
        stretches = -(-counts // length)
        self._first_stretches = np.cumsum(stretches) - stretches
        self._routes = {name: going_on(source.samples, name) for name in source.reader.decodes}

    def routes(self, indices: Int64s, speeds: Sequence[float]) -> Mapping[str, Route]:
        sequences = self._ends.searchsorted(indices, "right")
        nth = (indices - self._firsts[sequences]) // self._length
        first_column, routes = (self._first_stretches[sequences] + nth)[:, None], {}
        for number, (name, route) in enumerate(self._routes.items()):
            stretches = first_column + number
            ending = frozenset(range(stretches.item(0), stretches.item(-1)))
            owners = stretches % len(speeds)
            routes[name] = route._replace(owners=owners, stretches=stretches, ending=ending)
        return routes


class Lockstep(Router):
    """For streams. A batch has one sample of each stream, and each stream is one long stretch."""

    def __init__(self, columns: Sequence[str], streams: int) -> None:
        self._columns, self._streams = columns, streams

    def routes(self, indices: Int64s, speeds: Sequence[float]) -> Mapping[str, Route]:
        streams = (np.arange(len(indices)) % self._streams)[:, None]
        return {
            name: Route((streams + number) % len(speeds), streams + number, follows=True)
            for number, name in enumerate(self._columns)
        }


class InLanes(Router):
    """For the local shuffle. A worker is told all that a stretch will want when it begins.

    Args:
        order: the samples of the pass.
        starts: the first sample of each run of samples that one lane reads.
        gaps: for each column, the most rows between two offsets that one stretch bridges.
    """

    def __init__(
        self,
        source: SampleSource,
        order: Int64s,
        starts: Int64s,
        gaps: Mapping[str, int | None],
        seed_and_epoch: tuple[int, int],
    ) -> None:
        self._source, self._seed_and_epoch = source, seed_and_epoch
        samples = source.samples
        self._bounds = np.r_[starts, len(samples)]
        self._repeats = np.bincount(order, minlength=len(samples)).astype(np.uint8)
        self._spans = {
            name: spans_of(samples.offsets[name], gaps.get(name)) for name in source.reader.decodes
        }
        self._owners = np.full(len(starts), -1)
        self._left = np.zeros(len(starts), np.int64)
        self._open = np.zeros(0, np.int64)

    def routes(self, indices: Int64s, speeds: Sequence[float]) -> Mapping[str, Route]:
        runs, workers = self._run_of(indices), len(speeds)
        new = np.unique(runs[self._owners[runs] < 0])
        self._open = self._open[self._left[self._open] > 0]
        upcoming = self._begin(new, workers) if len(new) else {}
        np.subtract.at(self._left, runs, 1)
        routes = {}
        for name in self._spans:
            stretches = self._stretches(runs, name, workers)
            routes[name] = Route(stretches % workers, stretches, upcoming=upcoming.get(name))
        return routes

    def loads(self, workers: int) -> Sequence[float]:
        runs = np.bincount(self._owners[self._open], minlength=workers)
        counts = np.zeros(workers)
        for number, spans in enumerate(self._spans.values()):
            for span in range(spans.max() + 1):
                counts += runs[(np.arange(workers) - number - span) % workers]
        loads: list[float] = counts.tolist()
        return loads

    def _run_of(self, indices: Int64s) -> Int64s:
        runs: Int64s = self._bounds.searchsorted(indices, "right") - 1
        return runs

    def _stretches(self, runs: Int64s, column: str, workers: int) -> Int64s:
        """Number the stretch of each `[samples, T]` slot. A run's stretches are spread out."""
        spans, runs = self._spans[column], runs[:, None]
        owners = (self._owners[runs] + list(self._spans).index(column) + spans) % workers
        stretches: Int64s = (runs * (spans.max() + 1) + spans) * workers + owners
        return stretches

    def _begin(self, runs: Int64s, workers: int) -> dict[str, Int64s]:
        members = concatenated_ranges(self._bounds[runs], self._bounds[runs + 1])
        members = np.repeat(members, self._repeats[members])
        loads = np.bincount(self._owners[self._open], minlength=workers).tolist()
        for run in runs.tolist():
            self._owners[run] = owner = loads.index(min(loads))
            loads[owner] += 1
        self._open = np.r_[self._open, runs]
        np.add.at(self._left, self._run_of(members), 1)

        parts: dict[str, list[Int64s]] = {name: [] for name in self._spans}
        for name, uses in self._uses(members, workers):
            parts[name].append(uses)
            if len(parts[name]) > 8 and sum(map(len, parts[name])) > 2 * len(parts[name][0]):
                parts[name] = [_summed(np.concatenate(parts[name]))]
        return {
            name: own[0] if len(own) == 1 else _summed(np.concatenate(own))
            for name, own in parts.items()
        }

    def _uses(self, members: Int64s, workers: int) -> Iterator[tuple[str, Int64s]]:
        """Count a few samples at a time: dense windows have far more slots than frames."""
        reader, samples, format = self._source
        step = max(1, _SLOTS_AT_ONCE // max(map(len, samples.offsets.values())))
        for start in range(0, len(members), step):
            indices = members[start : start + step]
            rows, runs = samples.rows(indices, *self._seed_and_epoch), self._run_of(indices)
            for name in self._spans:
                positions, is_pad = rows.columns[name]
                videos, frames = reader.index.locate(name, positions)
                is_read = videos != NULL
                if name in format.pad_values:
                    is_read &= ~is_pad
                uses = videos, self._stretches(runs, name, workers), frames, np.ones_like(frames)
                yield name, _summed(np.stack(uses, axis=-1)[is_read])


def _summed(uses: Int64s) -> Int64s:
    """Sort rows of video, stretch, frame and count, and add up those of the same frame."""
    if not len(uses):
        return uses
    uses = uses[np.lexsort((uses[:, 2], uses[:, 1], uses[:, 0]))]
    firsts = np.flatnonzero(np.r_[True, (uses[1:, :3] != uses[:-1, :3]).any(axis=1)])
    summed = uses[firsts]
    summed[:, 3] = np.add.reduceat(uses[:, 3], firsts)
    return summed
