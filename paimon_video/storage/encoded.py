"""Where encoded videos and images lie, and which of their frames a column's rows show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paimon_video.arrays import Int64s
from paimon_video.storage.spill import Spill

NULL = -1  # The video id of a row without a frame.


class ByteRange(NamedTuple):
    """Where one encoded video lies. A length of -1 reaches to the end of the file."""

    uri: str
    offset: int
    length: int

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(self)


@dataclass(frozen=True)
class ImageRun:
    """Images that lie in one file of the table, or in `spill`. They are read as a video is."""

    uri: str
    digest: str
    offsets: Int64s = field(compare=False)
    sizes: Int64s = field(compare=False)
    spill: Spill | None = field(default=None, compare=False)

    @property
    def key(self) -> tuple[object, ...]:
        return self.uri, self.digest


@dataclass(frozen=True)
class SpilledVideo:
    """A video that the table holds as a BINARY value."""

    digest: str
    spill: Spill = field(compare=False)
    offset: int
    length: int
    uri: str = ""

    @property
    def key(self) -> tuple[object, ...]:
        return self.uri, self.digest


Encoded = ByteRange | ImageRun | SpilledVideo
Located = tuple[Int64s, Int64s]  # For each row: its source's id or NULL, and its frame there.


class VideoCells(NamedTuple):
    """Run `n` begins at row `rows[n]` with frame `frames[n]` of `videos[ids[n]]`."""

    videos: Sequence[Encoded]
    rows: Int64s
    ids: Int64s
    frames: Int64s
    row_count: int

    def runs_by_video(self) -> dict[Encoded, list[range]]:
        """Return the frames of each video that some row shows."""
        stops = self.frames + np.diff(self.rows, append=self.row_count)
        runs: dict[Encoded, list[range]] = {}
        for video, start, stop in np.c_[self.ids, self.frames, stops][self.ids != NULL].tolist():
            runs.setdefault(self.videos[video], []).append(range(start, stop))
        return runs

    def lookup(self, rows: Int64s) -> Located:
        """Return each row's video id, or NULL, and its frame number."""
        run = self.rows.searchsorted(rows, "right") - 1
        return self.ids[run], self.frames[run] + (rows - self.rows[run])
