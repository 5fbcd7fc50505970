"""The one protocol through which a dataset says which rows make its samples.

A *position* counts a table's rows in the order of their keys. A *sequence* is an unbroken run of
rows of one episode, and a sample's *anchor* is the row that its offsets count from.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from paimon_video.arrays import Bools, Int64s


class ColumnRows(NamedTuple):
    """`[samples, T]` positions, held at their sequence's ends, and which of them are padding."""

    positions: Int64s
    is_pad: Bools


class Rows(NamedTuple):
    """The rows of some samples. Columns with equal offsets may share their arrays."""

    anchors: Int64s
    columns: Mapping[str, ColumnRows]
    is_pad: Bools | None = None  # A field of the samples, for all their columns.
    marks_each: bool = False  # Whether the samples have a `<column>_is_pad` for each instead.

    @classmethod
    def single(cls, positions: Int64s, columns: Iterable[str]) -> "Rows":
        """Return a sample of one row for each position."""
        rows = ColumnRows(positions[:, None], np.zeros((len(positions), 1), bool))
        return cls(positions, dict.fromkeys(columns, rows))


class Samples(Protocol):
    """Samples are numbered sequence by sequence, and within one they move forward."""

    @property
    def counts(self) -> Int64s:
        """How many samples each sequence has."""

    @property
    def offsets(self) -> Mapping[str, tuple[int, ...]]:
        """For planning: each column's rows in a usual sample, counted from its anchor."""

    @property
    def stride(self) -> int:
        """For planning: the usual number of rows from one anchor to the next."""

    def __len__(self) -> int: ...

    def rows(self, indices: Int64s, seed: int, epoch: int) -> Rows:
        """Return the rows of these samples, which may depend on nothing but the arguments."""

    def settings(self) -> dict[str, Any]:
        """Return, as JSON, all besides the sequences that decides what an index means."""
