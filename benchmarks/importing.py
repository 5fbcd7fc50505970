"""Importing the robot dataset, in rows a second."""

import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
from pypaimon import multimodal
from pypaimon.table.row.blob import VideoFrameDescriptor

import paimon_video as pv
from benchmarks import footage, measure


def add_videos(episodes: list[pv.Episode], folder: Path) -> dict[str, Any]:
    """`add_videos` fills one video column, so each camera gets a table; one holds the actions."""
    connection = multimodal.connect(options={"warehouse": str(folder)})
    frames, tables = footage.ROBOT_FRAMES, {}
    for camera in footage.CAMERAS:
        rows = [
            pa.table(
                {"episode_index": [number] * frames, "frame_index": range(frames)}
                | ({} if tables else {"action": list(episode.rows["action"])})
            )
            for number, episode in enumerate(episodes)
        ]
        schema = rows[0].schema.append(pa.field(camera, pa.large_binary()))
        options = {"video-frame-field": camera, "blob.copy-buffer-size": "4 mb"}
        table = connection.create_table(camera, schema=schema, options=options)
        paths = (str(episode.videos[camera]) for episode in episodes)
        tables[camera] = table.add_videos(zip(paths, rows, strict=True))
    return tables


def stored(table: Any, camera: str) -> list[tuple[int, bytes, bytes]]:
    """Return the video and the keyframe index behind the last row of each episode."""
    last = table.scan().where(f"frame_index = {footage.ROBOT_FRAMES - 1}").to_arrow()[camera]
    read = table.raw_table.file_io.read_file_range
    return [
        (cell.frame_index, *(read(d.uri, d.offset, d.length) for d in (cell, index)))
        for cell in map(VideoFrameDescriptor.deserialize, last.to_pylist())
        if (index := cell.keyframe_index_descriptor)
    ]


def run(scratch: Path) -> None:
    episodes = footage.robot_episodes()
    rows = len(episodes) * footage.ROBOT_FRAMES

    def folder() -> Path:
        return Path(tempfile.mkdtemp(dir=scratch))

    ours, theirs = footage.table(episodes, folder()), add_videos(episodes, folder())
    for camera, table in theirs.items():
        if stored(ours, camera) != stored(table, camera) or not stored(ours, camera):
            raise SystemExit("The two imports stored different videos or keyframe indexes.")
    rates = measure.rates(
        {
            "pypaimon add_videos": lambda: add_videos(episodes, folder()) and rows,
            "ours": lambda: footage.table(episodes, folder()) and rows,
        },
        rounds=3,
    )
    measure.report("against add_videos", rates["ours"] / rates["pypaimon add_videos"], 5)
