"""The rows of a dataset's episodes, checked and in the table's types."""

import contextlib
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from paimon_video.arrays import Int64s
from paimon_video.decode.images import FORMATS
from paimon_video.errors import DataError, NotFoundError, PaimonVideoError
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.fetch import inside
from paimon_video.lerobot.layout import Dataset, SourceEpisode

logger = logging.getLogger("paimon_video")


class _DataFile(NamedTuple):
    path: Path
    rows: pa.Table
    is_conformed: bool  # Whether the rows have the table's types yet.
    order: Int64s  # Sorts the rows by episode.
    episodes: Int64s  # In that order.


class RowReader:
    """Holds one data file at a time."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._features = dataset.meta.info["features"]
        videos = feature.of_kind(self._features, "video")
        self._schema = pa.schema(
            f for f in feature.schema_of(self._features) if f.name not in videos
        )
        self._held: _DataFile | None = None
        self._undeclared: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def rows(self, episode: SourceEpisode) -> pa.Table:
        """Return all but the video columns. An error's text goes after the episode's name."""
        file = self._file(episode.data)
        found = file.order[slice(*file.episodes.searchsorted([episode.number, episode.number + 1]))]
        if len(found) != episode.length or not len(found):
            raise DataError(
                f"its length is given as {episode.length}, but {episode.data} has {len(found)} rows"
            )
        is_run = found[-1] - found[0] + 1 == len(found)
        rows = file.rows.slice(found[0], len(found)) if is_run else file.rows.take(found)
        if not file.is_conformed:
            rows = self._conformed(rows)
        if (rows["frame_index"].to_numpy() != np.arange(len(rows))).any():
            rows = rows.sort_by("frame_index")
            for at in np.flatnonzero(rows["frame_index"].to_numpy() != np.arange(len(rows)))[:1]:
                raise DataError(f"its row {at} has frame_index {rows['frame_index'][at]}, not {at}")
        for kind, texts in self._dataset.meta.labels.items():
            used = rows[f"{kind}_index"].unique().to_pylist()
            if unknown := [n for n in used if not isinstance(texts.get(n), str)]:
                raise DataError(f"its rows name the {kind}s {unknown}, which are not listed")
        return rows

    def _file(self, path: Path) -> _DataFile:
        if self._held is None or self._held.path != path:
            self._held = None
            rows, field = self._read(path), self._schema.field("episode_index")
            numbers = self._column(rows[field.name].combine_chunks(), field).to_numpy()
            order, is_conformed = np.argsort(numbers, kind="stable"), False
            # All at once is quicker. If that fails, each episode shows whether it is to blame.
            if not feature.of_kind(self._features, "image"):
                with contextlib.suppress(DataError):
                    rows, is_conformed = self._conformed(rows), True
            self._held = _DataFile(path, rows, is_conformed, order, numbers[order])
        return self._held

    def _read(self, path: Path) -> pa.Table:
        if not path.is_file():
            raise NotFoundError(f"its data file {path} is missing")
        try:
            with path.open("rb") as file:
                table = pq.read_table(file)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"its data file {path} is damaged ({error})") from error
        if missing := [name for name in self._schema.names if name not in table.column_names]:
            raise DataError(f"its data file {path} lacks the columns {missing}")
        if undeclared := {*table.column_names} - {*self._features} - self._undeclared:
            self._undeclared |= undeclared
            logger.warning("%s are no declared features, and are left out.", sorted(undeclared))
        return table

    def _conformed(self, rows: pa.Table) -> pa.Table:
        columns = [self._column(rows[f.name].combine_chunks(), f) for f in self._schema]
        return pa.Table.from_arrays(columns, schema=self._schema)

    def _column(self, values: pa.Array, field: pa.Field) -> pa.Array:
        described = self._features[field.name]
        try:
            if described["dtype"] == "image":
                return pa.array(map(self._image, values.to_pylist()), field.type)
            return feature.conform(values, described, field.type)
        except PaimonVideoError:
            raise
        except (ValueError, pa.ArrowException, OSError) as error:
            raise DataError(f"its column {field.name!r}: {error}") from error

    def _image(self, cell: object) -> bytes:
        if isinstance(cell, dict):
            path = cell.get("path")
            cell = cell.get("bytes") or (path and inside(self._dataset.root, path).read_bytes())
        if not isinstance(cell, bytes):
            raise ValueError("holds no image")
        return cell


def image_problems(rows: pa.Table, columns: Sequence[str], deep: bool) -> Iterator[str]:
    """Yield the first bad image of each column. Unless `deep`, only PNG is checked to its end."""
    for column in columns:
        for frame, cell in enumerate(rows[column]):
            try:
                with Image.open(io.BytesIO(cell.as_py()), formats=FORMATS) as image:
                    image.load() if deep else image.verify()
            except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
                yield f"frame {frame} of {column!r} is no image, or is damaged"
                break
