"""The files of an exported dataset."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.arrays import Int64s, evenly
from paimon_video.errors import DataError, DecodeError
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.meta import (
    FILES_PER_CHUNK,
    V3_LAYOUT,
    Meta,
    as_lists,
    stats_columns,
    with_totals,
)
from paimon_video.lerobot.remux import remux
from paimon_video.loading.figures import Numbers, Stats, describe
from paimon_video.loading.read import read_rows
from paimon_video.loading.reader import RowReader
from paimon_video.loading.statistics import PixelCounts, count_pixels
from paimon_video.storage.encoded import NULL

_DATA_FILE_BYTES = V3_LAYOUT["data_files_size_in_mb"] << 20
_FRAMES_SAMPLED = 500  # Of each camera, shared out by length.
_LEAST_SAMPLED = 2  # Of each episode.
_TOLERANCE_SECONDS = 5e-5  # Half of what LeRobot allows between a timestamp and its frame.
_IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def _place(prefix: str, number: int) -> dict[str, int]:
    chunk, file = divmod(number, FILES_PER_CHUNK)
    return {f"{prefix}chunk_index": chunk, f"{prefix}file_index": file}


class DatasetWriter:
    """Call `add` with each of the index's sequences in order, and then `finish`."""

    def __init__(
        self,
        reader: RowReader,
        root: Path,
        info: dict[str, Any],
        base: Meta | None,
        task: str | None,
        keep_all_tasks: bool,
    ) -> None:
        self._reader, self._index, self._root = reader, reader.index, root
        self._info, self._base, self._task = info | V3_LAYOUT, base, task
        self._info.pop("storage_format", None)
        self._features, self._fps = info["features"], info["fps"]
        self._frames = self._index.sequences.row_count
        self._labels: dict[str, dict[str, int]] = {"task": {}}
        for kind, texts in base.labels.items() if base else ():
            if (name := f"{kind}_index") in self._features:
                episodes = map(self._positions, range(len(self._index.sequences.starts)))
                parts = (self._index.take(name, positions).unique() for positions in episodes)
                used = {number for part in parts for number in part.to_pylist()}
                kept = [text for n, text in texts.items() if keep_all_tasks or n in used]
                self._labels[kind] = {text: number for number, text in enumerate(kept)}
        self._notes = _own_columns(base)
        self._episodes: list[dict[str, Any]] = []
        self._held: list[pa.Table] = []
        self._data_files = 0
        self._numbers: defaultdict[str, Numbers] = defaultdict(Numbers)
        self._pixels: defaultdict[str, PixelCounts] = defaultdict(PixelCounts)
        self._videos = {name: self._copy(name) for name in feature.of_kind(self._features, "video")}

    def _positions(self, episode: int) -> Int64s:
        sequences = self._index.sequences
        positions: Int64s = sequences.starts[episode] + np.arange(sequences.lengths[episode])
        return positions

    def add(self, episode: int) -> None:
        positions = self._positions(episode)
        own = {kind: self._texts(kind, positions) for kind in self._labels}
        numbers = self._bookkeeping(episode, positions, own)
        columns, stats = {}, {}
        for name, described in self._features.items():
            if described["dtype"] in ("image", "video"):
                stats[name] = self._camera_stats(name, positions)
            if name in feature.numeric(self._features):
                values = numbers.get(name)
                if values is None:
                    values = read_rows(self._reader, [name], positions)[name].numpy()
                shape = feature.shape_of(described)
                values = values.reshape(len(values), *shape).astype(described["dtype"])
                columns[name] = feature.to_arrow(
                    values, feature.array_type(values.dtype.name, shape)
                )
                stats[name] = describe(values)
                self._numbers[name].add(values)
            elif described["dtype"] != "video":
                columns[name] = self._other_column(name, described["dtype"], positions)
        row = {
            "episode_index": episode,
            "tasks": list(dict.fromkeys(own["task"])),
            "length": len(positions),
            **_place("data/", self._data_files),
            "dataset_from_index": int(positions[0]),
            "dataset_to_index": int(positions[-1]) + 1,
        }
        for places in self._videos.values():
            row |= next(places)
        row |= self._notes.get(self._index.sequences.keys[episode].as_py(), {})
        self._episodes.append(row | stats_columns(stats) | _place("meta/episodes/", 0))
        self._held.append(pa.table(columns))
        if sum(table.nbytes for table in self._held) >= _DATA_FILE_BYTES:
            self._write_data()

    def _texts(self, kind: str, positions: Int64s) -> list[str]:
        if self._base is None and self._task is not None:
            return [self._task] * len(positions)
        column = f"{kind}_index" if self._base else kind
        texts = self._index.take(column, positions).to_pylist()
        texts = [self._base.labels[kind].get(n) for n in texts] if self._base else texts
        if self._base and kind in self._index.selection.columns:  # A column that relabels.
            newer = self._index.take(kind, positions).to_pylist()
            texts = [new or old for new, old in zip(newer, texts, strict=True)]
        for text, position in zip(texts, positions.tolist(), strict=True):
            if not isinstance(text, str):
                raise DataError(f"There is no {kind} at {self._index.describe(column, position)}.")
        return list(texts)

    def _bookkeeping(
        self, episode: int, positions: Int64s, texts: dict[str, list[str]]
    ) -> dict[str, Any]:
        steps = np.arange(len(positions))
        numbers = {"episode_index": steps * 0 + episode, "frame_index": steps, "index": positions}
        for kind, known in self._labels.items():
            numbered = [known.setdefault(text, len(known)) for text in texts[kind]]
            numbers[f"{kind}_index"] = np.array(numbered)
        # LeRobot finds a row's frames by its timestamp.
        seconds = steps / self._fps
        stored = self._base and self._index.take("timestamp", positions).to_numpy()
        if stored is None or np.abs(stored - seconds).max() > _TOLERANCE_SECONDS:
            return numbers | {"timestamp": seconds}
        return numbers

    def _other_column(self, name: str, dtype: str, positions: Int64s) -> pa.Array:
        if dtype == "image":
            images = self._reader.encoded_images(name, positions)
            return pa.array([{"bytes": image, "path": None} for image in images], _IMAGE)
        values = self._index.take(name, positions)
        return (
            values.cast(feature.language_type(name, pa.json_())) if dtype == "language" else values
        )

    def _camera_stats(self, name: str, positions: Int64s) -> Stats:
        count = max(_LEAST_SAMPLED, _FRAMES_SAMPLED * len(positions) // self._frames)
        pixels = count_pixels(self._reader, name, evenly(positions, count))
        self._pixels[name].add(pixels)
        return self._in_stored_unit(name, pixels.describe())

    def _in_stored_unit(self, name: str, stats: Stats) -> Stats:
        depth = self._index.selection.depths.get(name)
        if depth is None or depth.per_unit == 1:
            return stats
        return {key: value if key == "count" else value / 1000 for key, value in stats.items()}

    def _stretches(self, camera: str) -> Iterator[tuple[int, list[range]]]:
        """Yield a video and the frames of the episodes that follow one another in it."""
        video, episodes = NULL, list[range]()
        for episode in range(len(self._index.sequences.lengths)):
            positions = self._positions(episode)
            videos, frames = self._index.locate(camera, positions)
            is_odd = (
                (videos == NULL)
                | (videos != videos[0])
                | (frames - frames[0] != positions - positions[0])
            )
            for position in positions[is_odd][:1].tolist():
                raise DataError(
                    "LeRobot needs an episode's frames to follow one another in one video, and the "
                    f"one at {self._index.describe(camera, position)} does not, or is NULL."
                )
            if episodes and (videos[0], frames[0]) != (video, episodes[-1].stop):
                yield video, episodes
                episodes = []
            video = videos.item(0)
            episodes.append(range(frames.item(0), frames.item(-1) + 1))
        yield video, episodes

    def _copy(self, camera: str) -> Iterator[dict[str, Any]]:
        """Write the camera's files as they are needed, and yield each episode's place in them."""
        prefix = f"videos/{camera}/"
        if "/" in camera or camera in (".", ".."):
            raise DataError(f"The column {camera!r} cannot name a folder of videos.")
        for number, (video, episodes) in enumerate(self._stretches(camera)):
            path = self._root / V3_LAYOUT["video_path"].format(
                video_key=camera, **_place("", number)
            )
            frames = range(episodes[0].start, episodes[-1].stop)
            try:
                opened = self._reader.open_video(camera, video)
                shift = remux(opened, frames, self._fps, path) - frames.start
            except DecodeError as error:
                where = self._index.describe(camera, int(self._positions(len(self._episodes))[0]))
                raise DecodeError(
                    f"Cannot export {where} without re-encoding: {error}. Transcode it first."
                ) from error
            for episode in episodes:
                yield _place(prefix, number) | {
                    f"{prefix}from_timestamp": (episode.start + shift) / self._fps,
                    f"{prefix}to_timestamp": (episode.stop + shift) / self._fps,
                }

    def _write_data(self) -> None:
        path = self._root / V3_LAYOUT["data_path"].format(**_place("", self._data_files))
        path.parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(path, self._held[0].schema) as writer:
            for episode in self._held:  # A row group each, as LeRobot writes them.
                writer.write_table(episode)
        self._held, self._data_files = [], self._data_files + 1

    def finish(self) -> None:
        if self._held:
            self._write_data()
        stats = {name: numbers.describe() for name, numbers in self._numbers.items()}
        stats |= {
            n: self._in_stored_unit(n, pixels.describe()) for n, pixels in self._pixels.items()
        }
        info = with_totals(self._info, len(self._episodes), self._frames, len(self._labels["task"]))
        if self._base and self._base.info.get("total_frames") == self._frames:
            info["splits"] = self._base.info.get("splits", info["splits"])
        labels = {kind: dict(enumerate(texts)) for kind, texts in self._labels.items()}
        figures = {name: as_lists(values) for name, values in stats.items()}
        Meta(info, figures, pa.Table.from_pylist(self._episodes), labels).write(self._root)


def _own_columns(base: Meta | None) -> dict[int, dict[str, Any]]:
    """Return what the dataset's makers noted about each episode, beyond LeRobot's own columns."""
    if base is None:
        return {}
    usual = ("stats/", "videos/", "data/", "meta/", "dataset_from_index", "dataset_to_index")
    names = [n for n in base.episodes.column_names if not n.startswith(usual)]
    rows = base.episodes.select([n for n in names if n not in ("tasks", "length")]).to_pylist()
    return {row.pop("episode_index"): row for row in rows}
