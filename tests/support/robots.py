"""LeRobot datasets for tests, and what their files hold according to pyarrow and FFmpeg."""

import contextlib
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import paimon_video as pv
from tests.support.truth import assert_frames

DATA = Path(__file__).parents[1] / "data"
V21, V30, ALL_KINDS = (DATA / f"lerobot_{name}" for name in ("v21", "v30", "v30_all"))
TOP, WRIST = "observation.images.top", "observation.images.wrist"
EPISODES, ROWS = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"


def imported(folder, *roots, **arguments):
    for root in roots:
        table = pv.import_lerobot(root, folder / "default.db/robot", progress=False, **arguments)
    return table


def copy(root, folder):
    return Path(shutil.copytree(root, folder / root.name))


def as_v20(folder):
    """v2.0 differs from v2.1 only in keeping statistics of the whole."""
    root = copy(V21, folder)
    lines = (root / "meta/episodes_stats.jsonl").read_text().splitlines()
    (root / "meta/episodes_stats.jsonl").unlink()
    (root / "meta/stats.json").write_text(json.dumps(json.loads(lines[0])["stats"]))
    with edited_info(root) as info:
        info["codebase_version"] = "v2.0"
    return root


@contextlib.contextmanager
def edited_info(root):
    info = json.loads((root / "meta/info.json").read_text())
    yield info
    (root / "meta/info.json").write_text(json.dumps(info))


@contextlib.contextmanager
def edited_rows(path):
    table = pq.read_table(path)
    rows = table.to_pylist()
    yield rows
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)


def video_of(root, camera):
    return root / f"videos/{camera}/chunk-000/file-000.mp4"


def companion(table, part):
    other = pv.open_table(f"{table.raw_table.table_path}__{part}")
    rows = other.scan().to_list()
    return {r["key"]: json.loads(r["value"]) for r in rows} if part in ("info", "stats") else rows


def truth(root):
    """Return each row with its task's text, and with (file, frame) for each video."""
    info = json.loads((root / "meta/info.json").read_text())
    cameras = [name for name, f in info["features"].items() if f["dtype"] == "video"]
    rows = [r for f in sorted(root.glob("data/*/*")) for r in pq.read_table(f).to_pylist()]
    is_v3 = info["codebase_version"] == "v3.0"
    if is_v3:
        tasks, episodes = (
            pq.read_table(root / f).to_pylist() for f in ("meta/tasks.parquet", EPISODES)
        )
    else:
        tasks = map(json.loads, (root / "meta/tasks.jsonl").read_bytes().splitlines())
    texts = {task["task_index"]: task["task"] for task in tasks}
    for row in rows:
        row["task"], number = texts[row["task_index"]], row["episode_index"]
        for camera in cameras:
            path, first = f"episode_{number:06}.mp4", 0
            if is_v3:
                path = f"file-{episodes[number][f'videos/{camera}/file_index']:03}.mp4"
                first = round(episodes[number][f"videos/{camera}/from_timestamp"] * info["fps"])
            folder = f"{camera}/chunk-000" if is_v3 else f"chunk-000/{camera}"
            row[camera] = root / "videos" / folder / path, first + row["frame_index"]
    return rows


def assert_holds(source, rows):
    """The source has these rows, numbered in order."""
    columns = [TOP, WRIST, "action", "index"]
    samples = pv.ContiguousWindowDataset(source, columns=columns, task=True)[:]
    assert len(samples) == len(rows)
    episode = -1
    for number, (sample, row) in enumerate(zip(samples, rows, strict=True)):
        episode += row["frame_index"] == 0
        assert (sample["episode_index"], sample["index"]) == (episode, [number])
        assert (sample["task"], sample["action"]) == (row["task"], [row["action"]])
        for camera in (TOP, WRIST):
            assert_frames(sample[camera], row[camera][0], [row[camera][1]])
