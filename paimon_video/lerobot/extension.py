"""Number a dataset's episodes on from a table's, and work out the metadata of both together."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paimon_video.arrays import Int64s
from paimon_video.errors import DataError
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.layout import Dataset
from paimon_video.lerobot.meta import Figures, Meta, as_lists, merge, stats_columns, with_totals
from paimon_video.loading.figures import Numbers, describe
from paimon_video.table.values import to_numpy

_WIDEST_EXACT = 1024  # Values a row. Wider features, such as point clouds, are not held whole.

logger = logging.getLogger("paimon_video")


class Numbering(NamedTuple):
    """Gives an episode's rows their numbers in the table."""

    labels: dict[str, dict[int, int]]  # For tasks and subtasks: the table's number of each.

    def __call__(
        self, rows: pa.Table, episode: int, first: int
    ) -> tuple[pa.Table, dict[str, Int64s]]:
        """Return the rows, and the columns that have changed."""
        count = len(rows)
        numbers = {
            "episode_index": np.full(count, episode),
            "index": np.arange(first, first + count),
        }
        for kind, new in self.labels.items():
            old, places = np.unique(rows[f"{kind}_index"].to_numpy(), return_inverse=True)
            numbers[f"{kind}_index"] = np.array([new[number] for number in old.tolist()])[places]
        changed = {n: v for n, v in numbers.items() if not np.array_equal(v, rows[n].to_numpy())}
        for name, values in changed.items():
            field = rows.schema.field(name)
            rows = rows.set_column(
                rows.column_names.index(name), field, pa.array(values, field.type)
            )
        return rows, changed


class Extension:
    """Takes each new episode's rows in turn.

    Args:
        base: the table's metadata, or None for a new table.
        skipped: how many of the dataset's first episodes the table has already.
    """

    def __init__(self, dataset: Dataset, base: Meta | None, skipped: int) -> None:
        self._dataset, self._base, self._skipped = dataset, base, skipped
        self.next_episode = _after(base, "episode_index", 1)
        self.next_index = _after(base, "dataset_to_index", 0)
        self._is_as_given = base is None  # Whether every number stays what it was.
        self._labels: dict[str, dict[int, str]] = {}
        self.numbering = Numbering({})
        for kind, texts in dataset.meta.labels.items():
            merged = self._labels[kind] = dict(base.labels.get(kind, {})) if base else {}
            numbers = {text: number for number, text in merged.items()}
            for text in texts.values():
                if text not in numbers:
                    numbers[text] = len(merged)
                    merged[len(merged)] = text
            self.numbering.labels[kind] = {old: numbers[text] for old, text in texts.items()}
        features = dataset.meta.info["features"]
        self._exact = [
            name
            for name in feature.numeric(features)
            if math.prod(features[name]["shape"]) <= _WIDEST_EXACT
        ]
        self._numbers: defaultdict[str, Numbers] = defaultdict(Numbers)
        self._changes: list[dict[str, Any]] = []  # To each episode's row of metadata.

    def renumbered(self, rows: pa.Table) -> pa.Table:
        count, first = len(rows), self.next_index
        rows, changed = self.numbering(rows, self.next_episode, first)
        self._is_as_given &= not changed
        tasks = rows["task_index"].unique().to_pylist()
        self._changes.append(
            {
                "episode_index": self.next_episode,
                "tasks": [self._labels["task"][number] for number in tasks],
                "dataset_from_index": first,
                "dataset_to_index": first + count,
                **stats_columns({name: describe(values) for name, values in changed.items()}),
            }
        )
        for name in self._exact:
            self._numbers[name].add(to_numpy(rows[name].combine_chunks()))  # type: ignore[arg-type]
        self.next_episode, self.next_index = self.next_episode + 1, first + count
        return rows

    def meta(self, read_column: Callable[[str], Iterable[Any]]) -> Meta:
        """`read_column` gives the values that the table holds, in parts."""
        base, own = self._base, self._dataset.meta
        totals = self.next_episode, self.next_index, len(self._labels["task"])
        info = with_totals(base.info if base else own.info, *totals)
        if self._is_as_given and "splits" in own.info:
            info["splits"] = own.info["splits"]
        stats = dict(own.stats) if base is None else self._merged_stats(base)
        if not (self._is_as_given and self._dataset.has_own_stats):
            for name in self._exact:
                for values in read_column(name):
                    self._numbers[name].add(values)
                stats[name] = as_lists(self._numbers.pop(name).describe())
        return Meta(info, stats, self._episodes(), self._labels)

    def _merged_stats(self, base: Meta) -> dict[str, Figures]:
        own, before = self._dataset.meta.stats, _after(base, "dataset_to_index", 0)
        weights = before, self.next_index - before
        return {
            name: merge(name, [figures, own[name]], weights)
            if name in own and name not in self._exact
            else figures
            for name, figures in base.stats.items()
        }

    def _episodes(self) -> pa.Table:
        base = self._base
        table = self._dataset.meta.episodes.slice(self._skipped).replace_schema_metadata()
        columns = dict(zip(table.column_names, table.columns, strict=True))
        for name in dict.fromkeys(name for changes in self._changes for name in changes):
            if name in columns or not name.startswith("stats/"):
                olds = columns[name].to_pylist() if name in columns else [None] * len(table)
                news = [
                    _newer(c.get(name), old) for c, old in zip(self._changes, olds, strict=True)
                ]
                columns[name] = pa.array(news)
                if name in table.column_names and name != "tasks":
                    columns[name] = columns[name].cast(table[name].type)
        if base is None:
            return pa.table(columns)
        if lost := [n for n in columns if n not in base.episodes.column_names and "/" not in n]:
            logger.warning("The table's episodes have no %s, so those are left out.", lost)
        for name in columns.keys() & base.episodes.column_names:
            if name.endswith("/chunk_index") and not name.startswith("meta/"):
                columns[name] = pc.add(columns[name], _after(base, name, 1))  # Other files.
        arrays = [
            _fitted(columns.get(f.name, pa.nulls(len(table))), f) for f in base.episodes.schema
        ]
        added = pa.Table.from_arrays(arrays, schema=base.episodes.schema)
        return pa.concat_tables([base.episodes, added])


def _fitted(values: pa.Array, field: pa.Field) -> pa.Array:
    try:
        return values.cast(field.type)
    except pa.ArrowException as error:
        if field.name.startswith("stats/"):  # Nothing reads them, and an export computes them anew.
            return pa.nulls(len(values), field.type)
        raise DataError(
            f"The episodes' column {field.name!r} is {values.type}, and {field.type} in the table."
        ) from error


def _newer(new: Any, old: Any) -> Any:
    """Keep the dataset's own order of an episode's tasks."""
    is_same = isinstance(new, list) and isinstance(old, list) and sorted(new) == sorted(old)
    return old if new is None or is_same else new


def _after(base: Meta | None, column: str, step: int) -> int:
    return 0 if base is None else int(pc.max(base.episodes[column]).as_py() or 0) + step
