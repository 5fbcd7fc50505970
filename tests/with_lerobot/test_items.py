"""Items equal those of LeRobot's own reader."""

import pickle

import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from pypaimon import multimodal
from pypaimon.multimodal.lerobot import PaimonLeRobotDataset

import paimon_video as pv
import paimon_video.integrations.lerobot
from tests.support import clips, robots, s3, tables, toy
from tests.support.needs import need
from tests.support.programs import prepared, run_page
from tests.support.robots import ALL_KINDS, TOP, V21, V30, WRIST
from tests.support.truth import assert_frames, plain_decode

WINDOWS = {TOP: [-2 / 30, 0], WRIST: [0], "action": [n / 30 for n in range(9)], "next.done": [0]}
OTHER_WINDOWS = {
    "observation.images.depth": [-1 / 30, 0],
    "observation.images.depth_m": [0],
    "observation.images.still": [0, 1 / 30],
    "grid": [0.1],
    "frame_index": [-0.1, 0.1],
}
PUBLIC = sorted((clips.SHARED / "lerobot").glob("v3_*"))


def plugged(table, **arguments):
    return LeRobotDataset("made/up", root=f"file://{table.raw_table.table_path}", **arguments)


def assert_same(ours, theirs):
    assert len(ours) == len(theirs)
    items = ours.__getitems__(list(range(len(ours))))
    for number, item in [*enumerate(items), (-1 % len(ours), ours[-1])]:
        wanted = theirs[number]
        assert item.keys() == wanted.keys()
        for key, value in wanted.items():
            if isinstance(value, torch.Tensor):
                assert (item[key].dtype, item[key].shape) == (value.dtype, value.shape), key
                assert torch.equal(item[key], value), key
            else:
                assert item[key] == value, key


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return robots.imported(tmp_path_factory.mktemp("all"), ALL_KINDS)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"delta_timestamps": WINDOWS, "return_uint8": True},
        {"delta_timestamps": OTHER_WINDOWS, "depth_output_unit": "m"},
        {"delta_timestamps": WINDOWS, "episodes": [2, 0], "image_transforms": torch.neg},
    ],
)
def test_every_kind_of_feature(table, arguments):
    ours, theirs = plugged(table, **arguments), LeRobotDataset("made/up", ALL_KINDS, **arguments)
    assert_same(pickle.loads(pickle.dumps(ours)), theirs)
    for name in ("episodes", "num_episodes", "absolute_to_relative_idx", "features", "fps"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert str(ours.meta.stats) == str(theirs.meta.stats)


@pytest.mark.parametrize("root", [ALL_KINDS, *PUBLIC], ids=lambda root: root.name)
def test_import_then_export(tmp_path, root):
    table, theirs = robots.imported(tmp_path, root), LeRobotDataset("made/up", root)
    assert_same(plugged(table), theirs)
    out = pv.export_lerobot(table, tmp_path / "out")
    assert_same(LeRobotDataset("made/up", out), theirs)


@pytest.mark.parametrize("backend", ["torchcodec", "pyav"])
def test_lerobot_reads_exports_of_other_videos(tmp_path, backend):
    path = clips.clip("h264_bpyramid.mp4")
    episode = pv.Episode({TOP: path}, {"task": ["look"] * 20}, first_frame=17)
    out = pv.export_lerobot(tables.imported(tmp_path, episode), tmp_path / "out")
    dataset = LeRobotDataset("made/up", out, return_uint8=True, video_backend=backend)
    assert_frames([dataset[n][TOP] for n in range(20)], path, range(17, 37))


def test_tags_deletes_and_the_cache(tmp_path):
    table = robots.imported(tmp_path, V30)
    table.raw_table.create_tag("first")
    robots.imported(tmp_path, V21)
    cache = {"frame_cache": str(tmp_path / "cache"), "frame_cache_bytes": "1e8"}
    for _ in range(2):
        tagged = plugged(table, revision="first", storage_options=cache)
        assert_same(tagged, LeRobotDataset("made/up", V30))
    assert tagged.meta.total_episodes == 3 and list(tmp_path.rglob("*.frames"))
    assert plugged(table)[53]["task"] == "push"
    table.delete("episode_index IN (1, 3, 4, 5)")
    curated = plugged(table)
    assert curated.episodes == [0, 2]
    assert_same(curated, LeRobotDataset("made/up", V30, episodes=[0, 2]))
    table.delete("index = 3")
    with pytest.raises(pv.PaimonVideoError, match="episode 0"):
        plugged(table)
    with pytest.raises(pv.PaimonVideoError, match=r"no tag.*first"):
        plugged(table, revision="frist")


def test_pypaimon_reads_ours(tmp_path):
    table = robots.imported(tmp_path, V21)
    pv.pin(table, "first")
    robots.imported(tmp_path, V30)
    for tag, rows in (("first", robots.truth(V21)), (None, robots.truth(V21) + robots.truth(V30))):
        dataset = PaimonLeRobotDataset(table, tag_name=tag, return_uint8=True)
        assert len(dataset) == len(rows)
        for item, row in zip(dataset.__getitems__(range(len(rows))), rows, strict=True):
            assert (item["task"], item["action"].tolist()) == (row["task"], row["action"])
            assert_frames([item[TOP]], row[TOP][0], [row[TOP][1]])


def test_we_read_and_extend_pypaimons(tmp_path):
    connection = multimodal.connect(options={"warehouse": str(tmp_path / "theirs")})
    connection.load_from_lerobot("robot", V30.as_uri())
    robots.imported(tmp_path / "ours", V30)
    for suffix in ("", "__info", "__stats", "__episodes", "__tasks"):
        ours, theirs = (
            pv.open_table(tmp_path / f"{whose}/default.db/robot{suffix}").raw_table
            for whose in ("ours", "theirs")
        )
        assert ours.fields == theirs.fields
    assert_same(plugged(connection.get_table("robot")), LeRobotDataset("made/up", V30))
    table = robots.imported(tmp_path / "theirs", V30, V21, V30)
    robots.assert_holds(table, robots.truth(V30) + robots.truth(V21))


def test_code_of_the_docs(cli):
    names = run_page("docs/lerobot.md", prepared(), cli)
    assert names["items"][19]["task"] == "pick" and len(names["items"]) == 20
    assert len(LeRobotDataset("made/up", "curated")) == 20


def test_a_root_in_a_bucket(tmp_path):
    need(s3.is_installed(), "SeaweedFS's weed command")
    with s3.server(tmp_path) as port:
        root, options = "s3://lake/default.db/robot", s3.options(port)
        pv.import_lerobot(V30, root, options=options)
        ours = LeRobotDataset("made/up", root, storage_options=options, delta_timestamps=WINDOWS)
        assert_same(ours, LeRobotDataset("made/up", V30, delta_timestamps=WINDOWS))


def test_an_unknown_storage_option_is_refused(table):
    assert len(plugged(table, storage_options={"s3.region": "here", "metastore": "filesystem"}))
    with pytest.raises(pv.PaimonVideoError, match="Did you mean 'frame_cache'"):
        plugged(table, storage_options={"framecache": "/data"})


def test_max_eval_samples_finds_each_rows_task(table):
    both = plugged(table, episodes=[2, 0]), LeRobotDataset("made/up", ALL_KINDS, episodes=[2, 0])
    for name in ("task_index", "index", "frame_index"):
        ours, theirs = (each.hf_dataset.data.column(name).to_pylist() for each in both)
        assert ours == theirs


def test_statistics_describe_the_episodes_that_are_served(tmp_path):
    table, rows = robots.imported(tmp_path, V30), robots.truth(V30)
    pv.pin(table, "whole")
    kept = [row for row in rows if row["episode_index"] != 1]
    filtered = plugged(table, storage_options={"where": f"task = '{rows[0]['task']}'"})
    table.delete("episode_index = 1")
    pixels = np.array([plain_decode(row[TOP][0])[row[TOP][1]] for row in kept]) / 255
    for dataset in (filtered, plugged(table)):
        assert_same(dataset, LeRobotDataset("made/up", V30, episodes=[0, 2]))
        stats, actions = dataset.meta.stats, [row["action"] for row in kept]
        assert stats["action"]["std"] == pytest.approx(np.std(actions, 0))
        assert stats["action"]["q99"] == pytest.approx(np.quantile(actions, 0.99, 0))
        assert stats[TOP]["mean"].ravel() == pytest.approx(pixels.mean((0, 2, 3)))
    original = LeRobotDataset("made/up", V30).meta.stats
    assert str(plugged(table, revision="whole").meta.stats) == str(original)
    with pytest.raises(pv.PaimonVideoError, match="needs whole episodes"):
        plugged(table, storage_options={"where": "frame_index < 3"})


def test_edits_reach_the_items(tmp_path, caplog):
    table, rows = robots.imported(tmp_path, V30), robots.truth(V30)
    pv.pin(table, "before")
    zero = [0.0] * len(rows[0]["action"])
    pv.set_columns(table, {"episode_index": [1], "task": ["stack"], "action": [zero], "some": [1]})
    pv.set_columns(table, {"episode_index": [0], "emb": [[0.5, 0.5]]})
    pv.set_columns(table, {"episode_index": [0, 1, 2], "score": [0.5, 1.5, 2.5]})
    dataset = plugged(table, delta_timestamps={"score": [0, 1 / 30]})
    items = dataset.__getitems__(range(len(rows)))
    tasks = ["stack" if row["episode_index"] == 1 else row["task"] for row in rows]
    assert [item["task"] for item in items] == tasks
    assert [dataset.meta.tasks.index[int(item["task_index"])] for item in items] == tasks
    assert dataset.hf_dataset[11]["task_index"] == items[11]["task_index"]
    assert dataset.meta.episodes[1]["tasks"] == ["stack"]
    assert items[11]["score"].tolist() == [1.5, 1.5] and dataset.meta.stats["score"]["max"] == 2.5
    actions = [zero if row["episode_index"] == 1 else row["action"] for row in rows]
    assert dataset.meta.stats["action"]["mean"] == pytest.approx(np.mean(actions, 0))
    copy = pv.transcode(table, tmp_path / "default.db/copy", size=32).table
    assert plugged(copy).meta.stats["action"]["mean"] == pytest.approx(np.mean(actions, 0))
    assert "some" not in items[0] and "['some', 'emb']" in caplog.text
    assert plugged(table, storage_options={"where": "some = 1"})[0]["some"] == 1
    assert_same(plugged(table, revision="before"), LeRobotDataset("made/up", V30))


def test_a_recorded_table_is_served_and_exported(tmp_path):
    frames, actions = [toy.picture(n) for n in range(6)], np.float32(np.eye(6))
    episode = pv.Episode({TOP: frames}, {"action": actions}, task="wave")
    table = pv.import_videos([episode] * 2, tmp_path / "default.db/t", fps=10)
    ours = plugged(table)
    assert_same(ours, LeRobotDataset("made/up", pv.export_lerobot(table, tmp_path / "out")))
    assert (toy.number_of(ours[9][TOP]), ours[9]["task"]) == (3, "wave")
    assert ours.meta.stats[TOP]["mean"].shape == (3, 1, 1)
