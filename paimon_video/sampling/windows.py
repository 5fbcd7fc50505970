"""Which rows make each sample. Holds a few numbers for each sequence and none for each row."""

from typing import Any

import numpy as np
import xxhash

from paimon_video.arrays import Int64s
from paimon_video.sampling.offsets import WindowShape
from paimon_video.sampling.samples import ColumnRows, Rows


class Windows:
    """The samples of sequences that begin at positions `starts` and have `lengths` rows."""

    def __init__(self, shape: WindowShape, starts: Int64s, lengths: Int64s) -> None:
        self.shape = shape
        self._starts, self._lengths = starts, lengths
        self.offsets, self.stride = shape.offsets, shape.stride
        alike: dict[tuple[int, ...], list[str]] = {}
        for name, offsets in shape.offsets.items():
            alike.setdefault(offsets, []).append(name)
        self._columns = [(np.array(offsets), names) for offsets, names in alike.items()]
        self._stride = min(shape.stride, int(lengths.max()))

        # Anchors lie every `stride` rows from a sequence's first, whatever is then dropped.
        low, high = shape.reach
        self._scheduled = -(-lengths // self._stride)
        self._first_whole = -(min(low, 0) // self._stride)
        last_whole = (lengths - 1 - max(high, 0)) // self._stride
        self._whole = np.maximum(last_whole + 1 - self._first_whole, 0)
        self.counts: Int64s = self._whole if shape.boundary == "drop" else self._scheduled
        self._ends = np.cumsum(self.counts)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def first_incomplete(self) -> int | None:
        """Return the position of the first anchor whose window passes an end of its sequence."""
        for sequence in np.flatnonzero(self._whole < self._scheduled)[:1]:
            before = 0 if self._first_whole else self._whole[sequence]
            return int(self._starts[sequence] + before * self._stride)
        return None

    def rows(self, indices: Int64s, seed: int, epoch: int) -> Rows:
        sequences = self._ends.searchsorted(indices, "right")
        nth = indices - self._ends[sequences] + self.counts[sequences]
        dropped = self._first_whole if self.shape.boundary == "drop" else 0
        steps = ((nth + dropped) * self._stride)[:, None]
        starts, lasts = self._starts[sequences, None], self._lengths[sequences, None] - 1
        found: dict[str, ColumnRows] = {}
        for offsets, names in self._columns:
            wanted = steps + offsets
            held = np.minimum(np.maximum(wanted, 0), lasts)
            found |= dict.fromkeys(names, ColumnRows(starts + held, held != wanted))
        columns = {name: found[name] for name in self.offsets}
        anchors, size = (starts + steps)[:, 0], self.shape.window_size
        if size is None:
            return Rows(anchors, columns, marks_each=True)
        return Rows(anchors, columns, is_pad=steps + np.arange(size) > lasts)

    def settings(self) -> dict[str, Any]:
        shape = self.shape
        offsets = xxhash.xxh3_64_hexdigest(repr(sorted(shape.offsets.items())).encode())
        return {
            "window_size": shape.window_size,
            "stride": shape.stride,
            "boundary": shape.boundary,
            "offsets": offsets,
        }
