"""Read the metadata of a v2.0, v2.1 or v3.0 dataset, and give it all the form of v3.0."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from paimon_video.errors import DataError, NotFoundError, PaimonVideoError
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.fetch import inside
from paimon_video.lerobot.meta import FILES_PER_CHUNK, V3_LAYOUT, Meta, merge, stats_columns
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
        info = _json(root / "meta/info.json")
        version = str(info.get("codebase_version"))
        if version not in ("v2.0", "v2.1", "v3.0"):
            raise DataError(f"It has version {version}, and only v2.0, v2.1 and v3.0 are read.")
        _check_info(info)
        dataset = _read_v3(root, info) if version == "v3.0" else _read_v2(root, info)
        _check_listing(dataset)
    except FileNotFoundError as error:
        raise NotFoundError(
            f"The dataset {name} lacks the file {error.filename or error}."
        ) from error
    except PaimonVideoError as error:
        raise type(error)(f"Cannot import {name}. {error}") from error
    except KeyError as error:
        raise DataError(f"The metadata of {name} lacks the entry {error}.") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The metadata of {name} is malformed: {error}") from error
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


def _json_lines(path: Path) -> Iterator[dict[str, Any]]:
    data = path.read_bytes()
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        data = data.decode("utf-16").encode()
    for number, line in enumerate(data.splitlines(), 1):
        if line.strip():
            yield _parsed(line, f"Line {number} of meta/{path.name}")


def _parquet(path: Path) -> pa.Table:
    with path.open("rb") as file:
        try:
            return pq.read_table(file)
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{path} is damaged: {error}") from error


def _check_info(info: dict[str, Any]) -> None:
    if isinstance(info["fps"], str | bool) or not 0 < info["fps"] < math.inf:
        raise DataError(f"Its fps is {info['fps']!r}, which is no positive number.")
    for name, described in info["features"].items():
        described["shape"] = shape = list(described.get("shape") or [1])
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise DataError(f"The feature {name!r} has the shape {shape}.")
        if described["dtype"] == "video" and ("," in name or name != name.strip()):
            raise DataError(f"{name!r} cannot name a video column.")
    if missing := [name for name in feature.BOOKKEEPING if name not in info["features"]]:
        raise DataError(f"meta/info.json lacks the features {missing}.")
    feature.schema_of(info["features"])


def _check_listing(dataset: Dataset) -> None:
    info, episodes = dataset.meta.info, dataset.episodes
    if not episodes:
        raise DataError("It has no episodes.")
    if twice := [n for n, count in Counter(e.number for e in episodes).items() if count > 1]:
        raise DataError(f"The episodes {twice[:10]} are listed twice.")
    if info["total_episodes"] != len(episodes):
        raise DataError(
            f"meta/info.json counts {info['total_episodes']} episodes, "
            f"but {len(episodes)} are listed."
        )
    for episode in episodes:
        times = [t for segment in episode.videos.values() for t in segment[1:] if t is not None]
        if not (isinstance(episode.length, int) and all(map(math.isfinite, times))):
            raise DataError(f"Episode {episode.number} has no proper length or timestamps.")


def _read_v3(root: Path, info: dict[str, Any]) -> Dataset:
    files = sorted((root / "meta/episodes").glob("*/*.parquet"))
    if not files:
        raise DataError("It has no Parquet files in meta/episodes.")
    table = pa.concat_tables(map(_parquet, files), promote_options="permissive")
    table = table.sort_by("episode_index")

    def path(template: str, row: dict[str, Any], prefix: str, **more: str) -> Path:
        place = {key: row[f"{prefix}/{key}"] for key in ("chunk_index", "file_index")}
        return inside(root, info[template].format(**place, **more))

    episodes = []
    for row in table.select([n for n in table.column_names if "stats/" not in n[:6]]).to_pylist():
        videos = {
            key: Segment(
                path("video_path", row, f"videos/{key}", video_key=key),
                *(float(row[f"videos/{key}/{end}_timestamp"]) for end in ("from", "to")),
            )
            for key in feature.of_kind(info["features"], "video")
        }
        data = path("data_path", row, "data")
        episodes.append(SourceEpisode(row["episode_index"], row["length"], data, videos))
    labels = {
        kind: labels_in(_parquet(root / f"meta/{kind}s.parquet"), kind)
        for kind in ("task", "subtask")
        if f"{kind}_index" in info["features"]
    }
    stats = _own_stats(root)
    return Dataset(root, Meta(info, stats, table, labels), episodes, bool(stats))


def _own_stats(root: Path) -> dict[str, Any]:
    return _json(root / "meta/stats.json") if (root / "meta/stats.json").exists() else {}


def _read_v2(root: Path, info: dict[str, Any]) -> Dataset:
    cameras = feature.of_kind(info["features"], "video")
    listed = sorted(_json_lines(root / "meta/episodes.jsonl"), key=lambda row: row["episode_index"])
    each_stats = {}
    if (path := root / "meta/episodes_stats.jsonl").exists():
        each_stats = {row["episode_index"]: row["stats"] for row in _json_lines(path)}
    episodes, rows = [], []
    for row in listed:
        number, length = row["episode_index"], row["length"]
        place = {"episode_chunk": number // info["chunks_size"], "episode_index": number}
        videos = {
            key: Segment(inside(root, info["video_path"].format(**place, video_key=key)))
            for key in cameras
        }
        data = inside(root, info["data_path"].format(**place))
        episodes.append(SourceEpisode(number, length, data, videos))
        row = {"episode_index": number, "tasks": [], **row}
        chunk, file = divmod(number, FILES_PER_CHUNK)
        for prefix in ("data", *(f"videos/{key}" for key in cameras)):
            row |= {f"{prefix}/chunk_index": chunk, f"{prefix}/file_index": file}
            if prefix != "data":
                row[f"{prefix}/from_timestamp"] = 0.0
                row[f"{prefix}/to_timestamp"] = length / info["fps"]
        row |= stats_columns(each_stats.get(number, {}))
        rows.append(row | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0})
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: [row.get(name) for row in rows] for name in names})

    # In v2.1 a stats.json is a leftover, which LeRobot ignores too.
    parts = [(each_stats[e.number], e.length) for e in episodes if e.number in each_stats]
    stats = {} if parts else _own_stats(root)
    for name in parts[0][0] if parts else ():
        known = [(figures[name], length) for figures, length in parts if name in figures]
        stats[name] = merge(*zip(*known, strict=True))
    tasks = {row["task_index"]: row["task"] for row in _json_lines(root / "meta/tasks.jsonl")}
    info = {k: v for k, v in info.items() if k not in ("total_chunks", "total_videos")} | V3_LAYOUT
    meta = Meta(info, stats, table, {"task": dict(sorted(tasks.items()))})
    return Dataset(root, meta, episodes, False)
