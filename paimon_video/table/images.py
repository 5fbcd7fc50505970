"""An image column as runs of images that lie in one file. Only their places are kept."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xxhash
from pypaimon.table.row.blob import BlobDescriptor

from paimon_video.errors import DataError
from paimon_video.table.cells import NULL, ImageRun, Int64s, Runs, VideoCells
from paimon_video.table.spill import Spill

_IMAGES_PER_RUN = 256


class ImageCellsBuilder:
    """BLOB values are read from the table when wanted. BINARY values, which a table gives only
    by whole pages, are copied to a temporary file.
    """

    def __init__(self, where: str, is_blob: bool) -> None:
        self._where = where
        self.spill = None if is_blob else Spill(".images")
        self._images: list[ImageRun] = []
        self._runs = Runs()

    def add(self, cells: pa.Array) -> None:
        ids, frames = np.full(len(cells), NULL), np.arange(len(cells))
        rows = np.flatnonzero(cells.is_valid().to_numpy(zero_copy_only=False))
        done = 0
        for run in (
            self._in_table(cells) if self.spill is None else self._spilled(cells, self.spill)
        ):
            here, done = rows[done : done + len(run.sizes)], done + len(run.sizes)
            ids[here], frames[here] = len(self._images), np.arange(len(here))
            self._images.append(run)
        self._runs.add(ids, frames)

    def _in_table(self, cells: pa.Array) -> Iterator[ImageRun]:
        try:
            places = [BlobDescriptor.deserialize(cell) for cell in cells.drop_null().to_pylist()]
        except ValueError as error:
            raise DataError(f"{self._where} holds a value that is no BLOB ({error}).") from error
        for uri, same_file in itertools.groupby(places, lambda place: place.uri):
            ranges: Int64s = np.array([(place.offset, place.length) for place in same_file])
            for start in range(0, len(ranges), _IMAGES_PER_RUN):
                part = ranges[start : start + _IMAGES_PER_RUN]
                yield ImageRun(uri, xxhash.xxh3_128_hexdigest(part.data), *part.T)

    def _spilled(self, cells: pa.Array, spill: Spill) -> Iterator[ImageRun]:
        present = cells.drop_null()
        for start in range(0, len(present), _IMAGES_PER_RUN):
            images = present[start : start + _IMAGES_PER_RUN].to_pylist()
            sizes, data = np.array([len(image) for image in images]), b"".join(images)
            digest = xxhash.xxh3_128_hexdigest(data) + xxhash.xxh3_64_hexdigest(sizes.data)
            yield ImageRun("", digest, spill.size + np.cumsum(sizes) - sizes, sizes, spill)
            spill.append(data)

    def build(self) -> VideoCells:
        return self._runs.cells(self._images)
