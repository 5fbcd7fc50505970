"""Read the metadata of a v2.0, v2.1 or v3.0 dataset, and give it all the form of v3.0."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.entries import Entries
from paimon_video.errors import DataError, NotFoundError, PaimonVideoError
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.fetch import inside
from paimon_video.lerobot.meta import (
    FILES_PER_CHUNK,
    V3_LAYOUT,
    Figures,
    Meta,
    merge,
    stats_columns,
)
from paimon_video.lerobot.metadata import labels_in


class Segment(NamedTuple):
    """Where an episode is said to lie in a video. With no `end`, it is the whole file."""

    path: Path
    start: float = 0.0
    end: float | None = None


class SourceEpisode(NamedTuple):
    number: int
    length: int
    data: Path
    videos: dict[str, Segment]


class Dataset(NamedTuple):
    root: Path
    meta: Meta
    episodes: list[SourceEpisode]  # In the order of `meta.episodes`.
    has_own_stats: bool  # Whether it came with statistics of the whole.


def read_dataset(root: Path, name: str) -> Dataset:
    if not (root / "meta/info.json").is_file():
        raise NotFoundError(f"{name} is no LeRobot dataset: it has no meta/info.json.")
    try:
        info = Entries(_json(root / "meta/info.json"), "meta/info.json")
        version = str(info.values.get("codebase_version"))
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise DataError(f"It has version {version}, and only v2.0, v2.1 and v3.0 are read.")
        _check_info(info)
        dataset = _read_v3(root, info) if version == "v3.0" else _read_v2(root, info)
        _check_listing(dataset, info)
    except FileNotFoundError as error:
        raise NotFoundError(
            f"The dataset {name} lacks the file {error.filename or error}."
        ) from error
    except PaimonVideoError as error:
        raise type(error)(f"Cannot import {name}. {error}") from error
    return dataset


def _parsed(text: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)  # Bytes, so that it finds the encoding and drops a BOM.
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where} is no JSON: {error}.") from error
    if not isinstance(value, dict):
        raise DataError(f"{where} is no JSON object.")
    return value


def _json(path: Path) -> dict[str, Any]:
    return _parsed(path.read_bytes(), f"meta/{path.name}")


def _json_lines(path: Path) -> Iterator[Entries]:
    data = path.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16", "replace").encode()
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            where = f"Line {number} of meta/{path.name}"
            yield Entries(_parsed(line, where), where)


def _parquet(path: Path) -> pa.Table:
    with path.open("rb") as file:
        try:
            return pq.read_table(file)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} is damaged: {error}") from error


def _check_info(info: Entries) -> None:
    if info.number("fps") <= 0:
        raise info.wrong("fps", "a positive number")
    features = info.object("features")
    for name in features.values:
        described = features.object(name)
        shape = described.values["shape"] = described.values.get("shape") or [1]
        if not isinstance(shape, list) or not all(type(n) is int and 0 < n < 2**31 for n in shape):
            raise DataError(f"The feature {name!r} has the shape {shape}.")
        if described.of("dtype", str) == "video" and ("," in name or name != name.strip()):
            raise DataError(f"{name!r} cannot name a video column.")
        for key in ("info", "video_info"):
            if described.values.get(key):
                described.of(key, dict)
    if missing := [name for name in feature.BOOKKEEPING if name not in features.values]:
        raise DataError(f"meta/info.json lacks the features {missing}.")
    feature.schema_of(features.values)


def _check_listing(dataset: Dataset, info: Entries) -> None:
    episodes = dataset.episodes
    if twice := [n for n, count in Counter(e.number for e in episodes).items() if count > 1]:
        raise DataError(f"The episodes {twice[:10]} are listed twice.")
    if info.whole("total_episodes") != len(episodes):
        raise DataError(
            f"meta/info.json counts {info.whole('total_episodes')} episodes, "
            f"but {len(episodes)} are listed."
        )


def _path(root: Path, info: Entries, template: str, **fields: object) -> Path:
    text = info.of(template, str)
    try:
        return inside(root, text.format(**fields))
    except PaimonVideoError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):  # Each is a way to misspell one.
        raise info.wrong(template, f"a path that names only {', '.join(fields)}") from None


def _read_v3(root: Path, info: Entries) -> Dataset:
    files = sorted((root / "meta/episodes").glob("*/*.parquet"))
    if not files:
        raise DataError("It has no Parquet files in meta/episodes.")
    try:
        table = pa.concat_tables(map(_parquet, files), promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"The files in meta/episodes do not go together: {error}") from error

    def path(template: str, row: Entries, prefix: str, **more: str) -> Path:
        place = {key: row.whole(f"{prefix}/{key}") for key in ("chunk_index", "file_index")}
        return _path(root, info, template, **place, **more)

    features, episodes = info.any("features"), []
    plain = [name for name in table.column_names if not name.startswith("stats/")]
    for place, values in enumerate(table.select(plain).to_pylist()):
        number = Entries(values, f"Row {place} of meta/episodes").whole("episode_index")
        row = Entries(values, f"Episode {number} in meta/episodes")
        videos = {
            key: Segment(
                path("video_path", row, f"videos/{key}", video_key=key),
                *(row.number(f"videos/{key}/{end}_timestamp") for end in ("from", "to")),
            )
            for key in feature.of_kind(features, "video")
        }
        data = path("data_path", row, "data")
        episodes.append(SourceEpisode(number, row.whole("length"), data, videos))
    if not episodes:
        raise DataError("It has no episodes.")
    episodes.sort(key=lambda episode: episode.number)
    labels = {
        kind: labels_in(_parquet(root / f"meta/{kind}s.parquet"), kind)
        for kind in ("task", "subtask")
        if f"{kind}_index" in features
    }
    stats = _own_stats(root)
    meta = Meta(dict(info.values), stats, table.sort_by("episode_index"), labels)
    return Dataset(root, meta, episodes, bool(stats))


def _own_stats(root: Path) -> dict[str, Figures]:
    path = root / "meta/stats.json"
    return _checked_stats(Entries(_json(path), "meta/stats.json")) if path.exists() else {}


def _checked_stats(stats: Entries) -> dict[str, Figures]:
    for name in stats.values:
        figures = stats.object(name)
        for key, value in figures.values.items():
            try:
                is_numeric = value is None or np.asarray(value).dtype.kind in "biuf"
            except ValueError:  # Its lists differ in length.
                is_numeric = False
            if not is_numeric:
                raise figures.wrong(key, "an array of numbers")
    return dict(stats.values)


def _read_v2(root: Path, info: Entries) -> Dataset:
    cameras = feature.of_kind(info.any("features"), "video")
    listed = sorted(_json_lines(root / "meta/episodes.jsonl"), key=_episode_number)
    if not listed:
        raise DataError("It has no episodes.")
    each_stats = {}
    if (path := root / "meta/episodes_stats.jsonl").exists():
        lines = _json_lines(path)
        each_stats = {_episode_number(n): _checked_stats(n.object("stats")) for n in lines}
    episodes, rows = [], []
    for line in listed:
        number, length = _episode_number(line), line.whole("length")
        place = {"episode_chunk": number // info.whole("chunks_size", 1), "episode_index": number}
        videos = {
            key: Segment(_path(root, info, "video_path", **place, video_key=key)) for key in cameras
        }
        data = _path(root, info, "data_path", **place)
        episodes.append(SourceEpisode(number, length, data, videos))
        row = {"episode_index": number, "tasks": [], **line.values}
        chunk, file = divmod(number, FILES_PER_CHUNK)
        for prefix in ("data", *(f"videos/{key}" for key in cameras)):
            row |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
            if prefix != "data":
                row[f"{prefix}/from_timestamp"] = 0.0
                row[f"{prefix}/to_timestamp"] = length / info.number("fps")
        row |= stats_columns(each_stats.get(number, {}))
        rows.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})

    # In v2.1 a stats.json is a leftover, which LeRobot ignores too.
    parts = [(each_stats[e.number], e.length) for e in episodes if e.number in each_stats]
    stats = {} if parts else _own_stats(root)
    for name in parts[0][0] if parts else ():
        known = [(figures[name], max(length, 1)) for figures, length in parts if name in figures]
        stats[name] = merge(name, *zip(*known, strict=True))
    lines = _json_lines(root / "meta/tasks.jsonl")
    tasks = {line.whole("task_index"): line.any("task") for line in lines}
    kept = {k: v for k, v in info.values.items() if k not in ("total_chunks", "total_videos")}
    meta = Meta(kept | V3_LAYOUT, stats, _as_table(rows), {"task": dict(sorted(tasks.items()))})
    return Dataset(root, meta, episodes, False)


def _episode_number(line: Entries) -> int:
    return line.whole("episode_index")


def _as_table(rows: list[dict[str, Any]]) -> pa.Table:
    columns = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        try:
            columns[name] = pa.array([row.get(name) for row in rows])
        except (pa.ArrowException, OverflowError) as error:
            raise DataError(f"Its episodes give values of different kinds as {name!r}.") from error
    return pa.table(columns)
