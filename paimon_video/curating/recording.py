"""Add episodes to a table, from video files or from raw frames."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pypaimon.multimodal.table import MultimodalTable

from paimon_video import checks
from paimon_video.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    PaimonVideoError,
    settle,
)
from paimon_video.lerobot import metadata
from paimon_video.lerobot.episode_table import EPISODE_ID
from paimon_video.runtime.progress import with_progress
from paimon_video.runtime.threads import result_of
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.scratch import scratch_folder
from paimon_video.table.location import Location, Options, find_table, resolve
from paimon_video.table.query import Query
from paimon_video.table.selection import GROUP_KEY
from paimon_video.table.snapshot import PinnedScan
from paimon_video.wording import counted
from paimon_video.writing.destination import with_columns
from paimon_video.writing.encoder import Encoding
from paimon_video.writing.files import VideoFile
from paimon_video.writing.fitting import CheckedEpisode, Episodes
from paimon_video.writing.recorder import Recorder
from paimon_video.writing.rows import to_table
from paimon_video.writing.spread import Spread
from paimon_video.writing.videos import check_videos, checked_episode
from paimon_video.writing.writer import Destination, next_episode

PathLike = str | os.PathLike[str]

logger = logging.getLogger("paimon_video")


@dataclass(frozen=True)
class Episode:
    """One recording: a video for each camera, and what else is known about each frame.

    Args:
        videos: for each video column, a file or its frames. Frames are a uint8 `[T, H, W, 3]` RGB
            array, which may lie in an HDF5 or Zarr file, or any iterable of `[H, W, 3]` arrays,
            Pillow images, encoded images or their paths.
        rows: one row for each frame: a dict of columns, a list of dicts, a DataFrame or an
            Arrow table. Columns may be NumPy arrays or tensors of any rank.
        first_frame: give it if `rows` cover only a part of the videos, from this frame on.
        task: what the robot was told to do. With it, the table is a LeRobot table.
        id: a text or a number that names this recording, such as its file. An episode whose id the
            table has is passed over, and its frames are not read.

    Example:
        >>> frames, actions = np.zeros((30, 48, 64, 3), np.uint8), np.ones((30, 7), np.float32)
        >>> episode = pv.Episode({"top": frames}, {"action": actions}, task="wave", id="monday-1")
    """

    videos: Mapping[str, Any]
    rows: Any = None
    first_frame: int | None = None
    task: str | None = None
    id: str | int | None = None


class _Item(NamedTuple):
    """An episode whose frames have all been read. Their videos may still be in the encoder."""

    name: str
    episode: Episode
    is_path: bool  # Whether it was given as a bare path.


def import_videos(
    videos: Iterable[PathLike | Episode],
    location: Location,
    *,
    options: Options = None,
    skip_bad: bool = False,
    ray: bool = False,
    progress: bool = True,
    ragged: str | Iterable[str] = (),
    fps: float | None = None,
    codec: Literal["h264", "hevc", "av1", "mpeg4"] = "h264",
    gop: int = 2,
    crf: int = 23,
    robot_type: str | None = None,
    names: Mapping[str, Sequence[str]] | None = None,
) -> MultimodalTable:
    """Add an episode for each item to a table, which is created if need be.

    Video files are stored as they are, and raw frames are encoded as they are read. Every video is
    checked first, and all rows appear in one commit.

    Args:
        videos: paths and `Episode`s. A generator is taken one item at a time, so an item's files
            need to be open only until the next one is asked for.
        location: the table's, as for `open_table`.
        options: the catalog's options.
        skip_bad: leave out the items that have a bad file or frame, with a warning for each.
        ray: check and write on the Ray cluster, whose workers must see the files and the table.
        progress: show a bar on standard error.
        ragged: array columns whose shape may differ from the table's. Others are refused.
        fps: the rate of raw frames, and of a LeRobot table. Video files state their own.
        codec: for raw frames, as in `transcode`.
        gop: likewise, the frames from one keyframe to the next.
        crf: likewise, the quality. Lower is better and larger.
        robot_type: for a new LeRobot table.
        names: for a new LeRobot table: the name of each value in a column, such as the joints in
            `{"action": ["waist", "elbow"]}`.

    Returns:
        The table. A path gives it the columns `episode_index`, `frame_index`, `timestamp`, `path`
        and `video`. An `Episode` gives the first three, those of its rows, and its cameras.

    Raises:
        ValueError: a video or a frame is bad, rows and frames differ in number, or a column does
            not fit the table.
        OSError: a file is missing, or the table cannot be written.

    Example:
        >>> frames = np.zeros((30, 48, 64, 3), np.uint8)
        >>> episode = pv.Episode({"top": frames}, task="wave", id="monday-1")
        >>> for day in range(2):
        ...     robot = pv.import_videos([episode], "lake/default.db/waves", fps=15, progress=False)
        >>> pv.episodes(robot).select(["task", "seconds", "episode_id"]).to_pylist()
        [{'task': 'wave', 'seconds': 2.0, 'episode_id': 'monday-1'}]
    """
    destination, spread = Destination(location, options, ragged), Spread(ray, progress)
    catalog, name = resolve(location, options)
    if fps is not None and checks.finite(fps, "fps") <= 0:
        raise ArgumentError(f"fps must be positive, not {fps!r}.")
    given = [videos] if isinstance(videos, str | os.PathLike | Episode) else videos
    ids = _Ids(catalog, name)
    with scratch_folder() as scratch:
        with contextlib.closing(Recorder(scratch, Encoding(codec, gop, crf))) as recorder:
            items = _gathered(given, ids, recorder, fps, spread)
        if ids.passed_over:
            logger.warning("%s has %s already, by id.", name, counted(ids.passed_over, "episode"))
        if not items and ids.table is not None:
            return ids.table
        if not items:
            raise ArgumentError("There are no videos to import.")
        items, files = _checked(items, skip_bad, spread)
        episodes = Episodes(lambda item: _episode(item, files), items)
        if items[0].episode.task is None:
            if robot_type or names:
                raise ArgumentError("robot_type and names are for episodes that have a task.")
            return _append(destination, items, episodes, ids, spread)
        from paimon_video.lerobot.recorded import Recording, add_recording

        notes = [(str(item.episode.task), _id_of(item.episode)) for item in items]
        recording = Recording(episodes, notes, fps, robot_type, names or {})
        return add_recording(catalog, name, recording, scratch, spread, ids.first_number)


def _id_of(episode: Episode) -> str | None:
    if episode.id is None:
        return None
    if not isinstance(episode.id, str | os.PathLike) and checks.as_integer(episode.id) is None:
        raise ArgumentTypeError(f"An episode's id is a text or an integer, not {episode.id!r}.")
    return str(episode.id)


class _Ids:
    """The ids that a table has. They are read when the first episode with one comes."""

    def __init__(self, catalog: Any, name: str) -> None:
        self._place, self._known = (catalog, name), set[str]()
        self.table: MultimodalTable | None = None
        self.first_number: int | None = None  # The table's next episode at that time.
        self.passed_over = 0

    def is_new(self, own: str) -> bool:
        if self.first_number is None:
            self.table, self.first_number = find_table(*self._place), 0
            if self.table is not None:
                with storage_errors(f"Cannot import into {self.table.name}"):
                    self.first_number = next_episode(self.table)
                self._known = _stored_ids(Query.of(self.table)) if self.first_number else set()
        is_new = own not in self._known
        self._known.add(own)
        self.passed_over += not is_new
        return is_new


def _stored_ids(query: Query) -> set[str]:
    if not metadata.is_lerobot_table(query.table):
        has_ids = EPISODE_ID in query.columns
        return set(map(str, PinnedScan(query, [EPISODE_ID]).counts())) if has_ids else set()
    listed = metadata.Companions(query.table).episodes
    if EPISODE_ID not in listed.column_names:
        return set()
    present = PinnedScan(query, [GROUP_KEY]).counts()
    pairs = zip(listed[GROUP_KEY].to_pylist(), listed[EPISODE_ID].to_pylist(), strict=True)
    return {str(own) for number, own in pairs if number in present and own is not None}


def _gathered(
    given: Iterable[PathLike | Episode],
    ids: _Ids,
    recorder: Recorder,
    fps: float | None,
    spread: Spread,
) -> list[_Item]:
    items: list[_Item] = []
    may_encode = spread.progress and fps is not None
    for number, each in enumerate(with_progress(given, may_encode and "Encoding")):
        episode = each if isinstance(each, Episode) else Episode({"video": each})
        own = _id_of(episode)
        if own is not None and not ids.is_new(own):
            continue
        paths, frames = _cameras(episode, is_path=episode is not each)
        label = own or ", ".join(paths.values())
        name = f"item {number} ({label})" if label else f"item {number}"
        if episode.task is not None and not (isinstance(episode.task, str) and episode.task):
            raise ArgumentTypeError(f"The task of {name} must be a text, not {episode.task!r}.")
        if items and (episode.task is None) != (items[0].episode.task is None):
            raise ArgumentError(f"Only one of {name} and {items[0].name} has a task.")
        files: dict[str, Any] = dict(paths)
        if frames:
            if fps is None:
                raise ArgumentError(f"{name} has raw frames, so their rate is needed. Pass fps=.")
            if spread.on_ray:
                raise ArgumentError("Raw frames are encoded on this machine. Drop ray=True.")
            files |= recorder.record(name, frames, fps)
        rows = episode.rows
        if rows is not None and (frames or not isinstance(given, Sequence)):
            rows = to_table(rows, name)  # While its file is open.
        in_order = {column: files[column] for column in episode.videos}
        episode = replace(episode, videos=in_order, rows=rows)
        items.append(_Item(name, episode, not isinstance(each, Episode)))
    return items


def _cameras(episode: Episode, is_path: bool) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the cameras that are files, and those that are frames."""
    if not isinstance(episode.videos, Mapping) or not episode.videos:
        raise ArgumentTypeError(
            f"Episode(videos=) takes {{column: path or frames}}, not {episode.videos!r:.80}."
        )
    paths, frames = {}, {}
    for column, video in episode.videos.items():
        if not isinstance(column, str) or not column or "," in column or column != column.strip():
            raise ArgumentError(f"{column!r} cannot name a video column.")
        is_iterable = isinstance(video, Iterable) or hasattr(video, "shape")
        if isinstance(video, str | os.PathLike):
            paths[column] = os.fspath(video)
        elif is_path or not is_iterable or isinstance(video, bytes | bytearray | Mapping):
            what = "its path" if is_path else "its path or its frames"
            raise ArgumentTypeError(f"A video is given by {what}, not {type(video).__name__}.")
        else:
            frames[column] = video
    return paths, frames


def _checked(
    items: list[_Item], skip_bad: bool, spread: Spread
) -> tuple[list[_Item], dict[str, VideoFile]]:
    """Return the items whose videos are all whole, and those videos by path."""
    problems: list[tuple[str, PaimonVideoError]] = []
    encoded = []
    for item in items:
        try:
            paths = {column: _finished(file) for column, file in item.episode.videos.items()}
            encoded.append(item._replace(episode=replace(item.episode, videos=paths)))
        except DataError as error:
            problems.append(("", error))
    paths_used = (path for item in encoded for path in item.episode.videos.values())
    found = check_videos(paths_used, spread.progress, spread.on_ray)
    total = len(found) + len(problems)
    problems += [("", error) for error in found.values() if isinstance(error, PaimonVideoError)]
    settle(problems, total, "video", skip_bad)
    files = {path: file for path, file in found.items() if isinstance(file, VideoFile)}
    whole = [
        item for item in encoded if all(path in files for path in item.episode.videos.values())
    ]
    if not whole:
        raise DataError("Every item has a bad video, so nothing was imported.")
    return whole, files


def _finished(file: "str | Future[Path]") -> str:
    return file if isinstance(file, str) else str(result_of(file))


def _episode(item: _Item, files: Mapping[str, VideoFile]) -> CheckedEpisode:
    episode, rows = item.episode, item.episode.rows
    cameras = {column: files[path] for column, path in episode.videos.items()}
    if item.is_path:
        rows = {"path": pa.repeat(episode.videos["video"], len(cameras["video"]))}
    return checked_episode(item.name, cameras, rows, episode.first_frame)


def _append(
    destination: Destination, items: list[_Item], episodes: Episodes, ids: _Ids, spread: Spread
) -> MultimodalTable:
    """Add them to a table that is no LeRobot table, where each row has its episode's id."""
    if all(item.episode.id is None for item in items):
        return destination.append(episodes, spread.progress, spread.on_ray)

    def with_id(number: int) -> CheckedEpisode:
        episode: CheckedEpisode = episodes[number]
        own = pa.scalar(_id_of(items[number].episode), pa.string())
        if EPISODE_ID in episode.columns:
            raise ArgumentError(f"In {episode.name}, rename {EPISODE_ID!r}: it is to hold the id.")
        return replace(
            episode, rows=episode.rows.append_column(EPISODE_ID, pa.repeat(own, len(episode.rows)))
        )

    if (table := ids.table) is not None and not metadata.is_lerobot_table(table.raw_table):
        with storage_errors(f"Cannot import into {table.name}"):
            with_columns(table.catalog, table.identifier, pa.schema({EPISODE_ID: pa.string()}))
    named = Episodes(with_id, range(len(items)))
    return destination.append(named, spread.progress, spread.on_ray, ids.first_number)
