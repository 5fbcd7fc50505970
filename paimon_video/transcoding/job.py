"""The share of a transcode that one thread or one worker does."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paimon_video.arrays import Bools, Int64s, Seconds
from paimon_video.errors import DataError
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.loading.source import BLOB_PARALLELISM
from paimon_video.rates import whole_if_close
from paimon_video.storage.encoded import NULL
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.scratch import scratch_folder
from paimon_video.wording import advice
from paimon_video.writing.encoder import Encoding, Loss
from paimon_video.writing.files import VideoFile, check_video
from paimon_video.writing.packs import Run
from paimon_video.writing.staging import Part, stage

_FRAMES_AT_ONCE = 32


@dataclass(frozen=True)
class Job:
    reader: RowReader
    table: Any
    schema: pa.Schema
    encoding: Encoding
    rates: Seconds  # Of each episode, or NaN.

    def __call__(self, sequences: range) -> tuple[list[Any], dict[str, Loss]]:
        """Write these episodes. Return the commit's messages, and each column's loss."""
        losses = dict.fromkeys(self.reader.decodes, Loss())
        doing = "Cannot keep the encoded videos in TMPDIR"
        with storage_errors(doing), scratch_folder() as scratch:
            parts = (self._part(number, scratch, losses) for number in sequences)
            return stage(self.table, parts), losses

    def _part(self, number: int, scratch: Path, losses: dict[str, Loss]) -> Part:
        index = self.reader.index
        positions = index.sequences.starts[number] + np.arange(index.sequences.lengths[number])
        columns: dict[str, pa.Array] = {}
        videos: dict[str, list[Run]] = {}
        for place, field in enumerate(self.schema):
            name = field.name
            if name == index.group_key:
                columns[name] = index.sequences.keys.take(np.full(len(positions), number))
            elif name == index.order_key:
                columns[name] = pa.array(index.sequences.orders(positions))
            elif name in losses:
                is_shown, file = index.locate(name, positions)[0] != NULL, None
                if is_shown.any():
                    path, shown = scratch / f"{number}-{place}.mp4", positions[is_shown]
                    fps = self._rate(number, name, shown)
                    loss = self.encoding.encode(self._pictures(name, shown), fps, path)
                    losses[name], file = losses[name].plus(loss), check_video(str(path))
                videos[name] = list(_runs(file, is_shown))
            elif "large_binary" in str(field.type):
                values = index.to_list(name, positions, BLOB_PARALLELISM)
                columns[name] = pa.array(values, field.type)
            else:
                columns[name] = index.take(name, positions)
        plain = pa.schema(field for field in self.schema if field.name in columns)
        arrays = [columns[field.name].cast(field.type) for field in plain]
        return Part(pa.Table.from_arrays(arrays, schema=plain), videos)

    def _rate(self, number: int, column: str, positions: Int64s) -> float:
        if np.isnan(rate := self.rates.item(number)):
            return self.reader.frame_rate(column, positions)
        return whole_if_close(rate)

    def _pictures(self, column: str, positions: Int64s) -> Iterator[NDArray[Any]]:
        shape = None
        for start in range(0, len(positions), _FRAMES_AT_ONCE):
            rows = positions[start : start + _FRAMES_AT_ONCE]
            part = read_rows(self.reader, [column], rows, follows=True)[column].numpy()
            if (shape := shape or part.shape[1:]) != part.shape[1:]:
                where = self.reader.index.describe(column, int(positions[start]))
                size = advice("size=(height, width)", "--size HEIGHTxWIDTH")
                raise DataError(f"The resolution changes near {where}. Pass {size}.")
            yield from part[:, :1] if self.reader.decodes[column].mode == "raw" else part


def _runs(file: VideoFile | None, is_shown: Bools) -> Iterator[Run]:
    """The new video has a frame for each row that is not NULL."""
    first = 0
    for has_frame, rows in itertools.groupby(is_shown.tolist()):
        count = len(list(rows))
        yield Run(file if has_frame else None, first, count)
        first += count if has_frame else 0
