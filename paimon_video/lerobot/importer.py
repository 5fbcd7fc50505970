"""Import a LeRobot dataset: check all of it, then write the frames and their metadata."""

import itertools
import logging
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pypaimon.multimodal.table import MultimodalTable

from paimon_video.errors import ArgumentError, DataError, PaimonVideoError, settle
from paimon_video.lerobot import companions, metadata, receipts
from paimon_video.lerobot import features as feature
from paimon_video.lerobot.extension import Extension, Numbering
from paimon_video.lerobot.fetch import local_copy
from paimon_video.lerobot.layout import Dataset, SourceEpisode, read_dataset
from paimon_video.lerobot.meta import Meta
from paimon_video.lerobot.row_index import index_for_pypaimon
from paimon_video.lerobot.rows import RowReader, image_problems
from paimon_video.lerobot.videos import Placed, place_videos
from paimon_video.runtime.progress import with_progress
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import Location, Options, find_table, resolve
from paimon_video.table.query import Query
from paimon_video.table.snapshot import PinnedScan, snapshot_of
from paimon_video.table.values import to_numpy
from paimon_video.writing.commit import Properties, commit_staged, latest_snapshot, lost_race
from paimon_video.writing.destination import create_table
from paimon_video.writing.packs import Run
from paimon_video.writing.spread import Spread, video_shares
from paimon_video.writing.staging import Part, stage
from paimon_video.writing.writer import next_episode, next_episode_note

logger = logging.getLogger("paimon_video")


class _Checked(NamedTuple):
    dataset: Dataset
    reader: RowReader
    videos: list[dict[str, Placed]]  # For each episode.
    receipts: list[receipts.Receipt]


def import_lerobot(
    root: Location,
    location: Location,
    *,
    options: Options = None,
    revision: str | None = None,
    source_options: Options = None,
    deep: bool = False,
    allow_extra_frames: bool = False,
    skip_bad: bool = False,
    progress: bool = True,
    ray: bool = False,
) -> MultimodalTable:
    """Add a v2.0, v2.1 or v3.0 dataset to the table at `location`, which is created if need be.

    Episodes that the table has been given before are not added again.

    Args:
        root: a folder, a URI, or a Hub repo id such as "lerobot/pusht".
        revision: the Hub's branch, tag or commit. By default the tag of the newest format, as in
            LeRobot, and `main` if there is none.
        source_options: credentials for a URI, if they are not those in `options`.
        deep: decode every frame, rather than those whose bytes look wrong.
        allow_extra_frames: accept an episode with more video frames than rows.
        skip_bad: leave bad episodes out, with a warning for each.
        ray: check and copy the videos on the Ray cluster, whose workers must see the dataset's
            folder and the table.
    """
    catalog, name = resolve(location, options)
    spread = Spread(ray, progress)
    if "$" in name:
        raise ArgumentError(f"A LeRobot dataset cannot be imported into the branch {name}.")
    with local_copy(root, revision, source_options or options) as folder:
        dataset = read_dataset(folder, str(root))
        table = find_table(catalog, name)
        if table is not None:
            _check_fit(table, dataset)
        checked = _check(dataset, deep, allow_extra_frames, skip_bad, spread)
        is_new = table is None
        if table is None:
            features, settings = (
                dataset.meta.info["features"],
                companions.options_for(catalog, name, dataset.meta),
            )
            videos = feature.of_kind(features, "video")
            table = create_table(catalog, name, feature.schema_of(features), videos, settings)
        try:
            _write(table, checked, spread)
        except BaseException:
            companions.clean_up(table, is_new)
            raise
    index_for_pypaimon(table)
    return table


def _check_fit(table: MultimodalTable, dataset: Dataset) -> None:
    query, info = Query.of(table), dataset.meta.info
    if not metadata.is_lerobot_table(query.table):
        raise ArgumentError(
            f"{query.name} exists and is no LeRobot table. Choose another location."
        )
    if latest_snapshot(table) is None:
        given = {field.name: field.type for field in feature.schema_of(info["features"])}
        is_same = given == {field.name: field.type for field in query.schema}
        found = [] if is_same else ["an unfinished import left it empty with other columns"]
    else:
        own = metadata.Companions(query.table).info
        found = feature.differences(own["features"], info["features"])
        if gone := [name for name in own["features"] if name not in query.columns]:
            found.append(f"its columns {gone} were renamed or dropped")
        names = metadata.own_names(query.table).values()
        if absent := [name for name in names if find_table(table.catalog, name) is None]:
            found.append(f"its companions must be beside it, as {absent}")
        if own["fps"] != info["fps"]:
            found.append(f"fps is {own['fps']} in the table and {info['fps']} in the dataset")
    if found:
        raise DataError(f"The dataset cannot be appended to {query.name}: {'; '.join(found)}.")


def _check(
    dataset: Dataset, deep: bool, allow_extra_frames: bool, skip_bad: bool, spread: Spread
) -> _Checked:
    info = dataset.meta.info
    placed = place_videos(dataset, deep=deep, allow_extra_frames=allow_extra_frames, spread=spread)
    checked = _Checked(dataset, RowReader(dataset), [], [])
    digest = receipts.Digest(dataset.meta.labels)
    problems: list[tuple[str, PaimonVideoError]] = []
    good: list[int] = []
    for place, episode in enumerate(
        with_progress(dataset.episodes, spread.progress and "Checking")
    ):
        where, videos, earlier = f"episode {episode.number}", {}, len(problems)
        for camera in sorted(episode.videos):
            if isinstance(outcome := placed[episode.number, camera], Placed):
                videos[camera] = outcome
            else:
                problems.append((f"{where}, {camera}: ", outcome))
        try:
            rows = checked.reader.rows(episode)
        except PaimonVideoError as error:
            problems.append((f"{where}: ", error))
            continue
        bad_images = image_problems(rows, feature.of_kind(info["features"], "image"), deep)
        problems += [(f"{where}: ", DataError(problem)) for problem in bad_images]
        if len(problems) > earlier:
            continue
        good.append(place)
        checked.videos.append(videos)
        checked.receipts.append(digest.add(rows, (video.digest for video in videos.values())))
    total, frames = len(dataset.episodes), sum(episode.length for episode in dataset.episodes)
    settle(problems, total, "episodes", skip_bad, bad=total - len(good))
    if not problems and info.get("total_frames") != frames:
        raise DataError(
            f"meta/info.json counts {info.get('total_frames')} frames, and its episodes {frames}."
        )
    if not problems:
        return checked
    meta = dataset.meta._replace(episodes=dataset.meta.episodes.take(good))
    meta = meta._replace(info={key: value for key, value in info.items() if key != "splits"})
    kept = Dataset(dataset.root, meta, [dataset.episodes[place] for place in good], False)
    return checked._replace(dataset=kept)


def _write(table: MultimodalTable, checked: _Checked, spread: Spread) -> None:
    dataset, query, doing = checked.dataset, Query.of(table), f"Cannot import into {table.name}"
    with storage_errors(doing):
        snapshot = snapshot_of(query.table)
        rows_before, base, entries = metadata.rows_of(snapshot), None, []
        if snapshot is not None:
            base = companions.read_meta(before := metadata.Companions(query.table, snapshot))
            entries = companions.read_receipts(before, rows_before)
            entries = entries or [receipts.entry(_receipt_of(query, base), rows_before)]
    skipped = receipts.episodes_known(entries, checked.receipts)
    if skipped:
        logger.warning("%s was given %d of these episodes before.", table.name, skipped)
    elif any(each.get("first") == checked.receipts[0].start for each in entries):
        logger.warning(
            "This dataset begins like one that %s was given before, but goes on differently. "
            "It is added whole, so episodes that both have are there twice.",
            table.name,
        )
    if skipped == len(dataset.episodes):
        companions.clean_up(table, is_new=False)
        return
    extension = Extension(dataset, base, skipped)
    if base is not None and next_episode(table) > extension.next_episode:
        raise DataError(
            f"{table.name} has episodes that its LeRobot metadata does not list, so new ones "
            f"cannot be numbered. Delete those from episode_index {extension.next_episode} on."
        )
    new = list(zip(dataset.episodes, checked.videos, strict=True))[skipped:]

    writer = _Writer(query.table, query.schema, checked.reader, extension.numbering)
    firsts = [extension.next_index, *(episode.length for episode, _ in new)]
    numbered = zip(itertools.count(extension.next_episode), itertools.accumulate(firsts), new)
    work = [_Work(episode, videos, number, first) for number, first, (episode, videos) in numbered]

    def parts() -> Iterator[Part]:
        for each in with_progress(work, spread.progress and "Writing"):
            rows = extension.renumbered(checked.reader.rows(each.episode))
            yield _part(rows, each.videos, query.schema)

    def column(name: str) -> Iterator[Any]:
        for batch in PinnedScan(query, [name]).batches() if base else ():
            yield to_numpy(batch.column(0))

    def write_companions() -> Properties:
        if metadata.rows_of(snapshot_of(query.table)) != rows_before:
            raise lost_race(table)
        rows = rows_before + sum(episode.length for episode, _ in new)
        entry = receipts.entry(checked.receipts[-1], rows) | {"first": checked.receipts[0].start}
        companions.write_meta(table, extension.meta(column), rows, [*entries, entry])
        return next_episode_note(latest_snapshot(table), extension.next_episode)

    if spread.on_ray:
        deque(parts(), 0)  # The metadata needs every row, but no video.
        runs = video_shares([[video.file for video in each.videos.values()] for each in work])
        staged = spread(writer.write, [work[run.start : run.stop] for run in runs], "Writing")
    else:
        staged = [stage(query.table, parts())]
    commit_staged(table, [message for each in staged for message in each], write_companions)


class _Work(NamedTuple):
    episode: SourceEpisode
    videos: dict[str, Placed]
    number: int
    first_index: int


class _Writer(NamedTuple):
    """What a Ray worker needs to write some episodes."""

    table: Any
    schema: pa.Schema
    reader: RowReader
    numbering: Numbering

    def write(self, work: list[_Work]) -> list[Any]:
        def part(each: _Work) -> Part:
            rows, _ = self.numbering(self.reader.rows(each.episode), each.number, each.first_index)
            return _part(rows, each.videos, self.schema)

        return stage(self.table, map(part, work))


def _part(rows: pa.Table, videos: dict[str, Placed], schema: pa.Schema) -> Part:
    plain = pa.schema(field for field in schema if field.name not in videos)
    if rows.schema != plain:
        given, count = rows.column_names, len(rows)
        arrays = [
            rows[f.name].cast(f.type) if f.name in given else pa.nulls(count, f.type) for f in plain
        ]
        rows = pa.Table.from_arrays(arrays, schema=plain)
    runs = {name: [Run(video.file, video.first_frame, len(rows))] for name, video in videos.items()}
    return Part(rows, runs)


def _receipt_of(query: Query, meta: Meta) -> receipts.Receipt:
    """Work out the receipt of a table that pypaimon imported, from its values alone."""
    features = meta.info["features"]
    names = [name for name in features if features[name]["dtype"] not in ("image", "video")]
    rows = PinnedScan(query, names).to_table().sort_by("index")
    digest, receipt = receipts.Digest(meta.labels), receipts.Receipt(0, "", None)
    _, firsts, lengths = np.unique(rows["episode_index"], return_index=True, return_counts=True)
    for first, length in zip(firsts.tolist(), lengths.tolist(), strict=True):
        receipt = digest.add(rows.slice(first, length))
    return receipt._replace(media=None)
