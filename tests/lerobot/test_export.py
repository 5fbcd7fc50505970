import json

import numpy as np
import pytest

import paimon_video as pv
from paimon_video.decode.videos import Video
from paimon_video.lerobot import dataset_writer
from paimon_video.lerobot.remux import remux
from paimon_video.writing.files import opened_video
from tests.support import clips, robots, tables
from tests.support.robots import ALL_KINDS, TOP, V21, V30, truth
from tests.support.truth import plain_decode


def pixels(rows, camera):
    return np.array([plain_decode(row[camera][0])[row[camera][1]] for row in rows])


def test_selected_episodes_are_renumbered_with_fresh_statistics(tmp_path):
    table = robots.imported(tmp_path, V30, V21)
    query = table.scan().where("episode_index IN (1, 2, 5)")
    root = pv.export_lerobot(query, tmp_path / "out", progress=False)
    wanted, found = truth(V30)[11:] + truth(V21)[16:], truth(root)
    assert [row["index"] for row in found] == list(range(27))
    assert [row["task_index"] for row in found] == [1] * 7 + [0] * 9 + [2] * 11
    for name in ("task", "action", "frame_index", "timestamp"):
        assert [row[name] for row in found] == [row[name] for row in wanted]
    assert np.array_equal(pixels(found, TOP), pixels(wanted, TOP))
    assert len(plain_decode(robots.video_of(root, TOP))) == 16  # Nothing of the others.
    stats = json.loads((root / "meta/stats.json").read_text())
    assert stats["action"]["mean"] == pytest.approx(np.mean([r["action"] for r in wanted], 0))
    assert np.ravel(stats[TOP]["mean"]) == pytest.approx(pixels(wanted, TOP).mean((0, 2, 3)) / 255)


def test_an_export_is_the_dataset_that_was_imported(tmp_path):
    table = robots.imported(tmp_path, ALL_KINDS)
    root = pv.export_lerobot(table, tmp_path / "out", progress=False)
    robots.assert_holds(robots.imported(tmp_path, root), truth(ALL_KINDS))  # So nothing is added.


@pytest.mark.parametrize("name", ["h264_open_gop.mp4", "av1_gop2.mp4"])
def test_a_table_that_is_not_from_lerobot(tmp_path, name):
    path = clips.clip(name)
    spans = [range(17, 30), range(30, 33), range(5, 9)]
    episodes = [pv.Episode({TOP: path}, {"step": list(span)}, span.start) for span in spans]
    root = pv.export_lerobot(tables.imported(tmp_path, *episodes), tmp_path / "out", task="look")
    rows = truth(root)
    assert {row["task"] for row in rows} == {"look"}
    assert np.array_equal(pixels(rows, TOP), [plain_decode(path)[n] for s in spans for n in s])


def test_what_cannot_be_exported_leaves_nothing(tmp_path, monkeypatch):
    table, out = robots.imported(tmp_path, V30), tmp_path / "exports/out"
    with pytest.raises(pv.PaimonVideoError, match="episode 0: 9 of its 11 rows"):
        pv.export_lerobot(table.scan().where("frame_index < 9"), out)
    with pytest.raises(pv.PaimonVideoError, match="exists already"):
        pv.export_lerobot(table, tmp_path)
    monkeypatch.setattr(dataset_writer.Meta, "write", lambda *_: open("/dev/full/x"))  # noqa: SIM115
    with pytest.raises(OSError, match="Cannot write"):
        pv.export_lerobot(table, out)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("path", clips.made(), ids=lambda path: path.name)
def test_a_stretch_of_any_video_is_copied_exactly_or_refused(tmp_path, path):
    whole = plain_decode(path)
    frames = range(len(whole) // 3, len(whole) // 2 + 1)
    with opened_video(str(path)) as (_, source, table):
        try:
            first = remux(Video(source, table), frames, 30, tmp_path / "out.mp4")
        except pv.PaimonVideoError:
            assert not path.name.startswith(("av1", "h264.", "h264_open", "hevc_open", "vp9"))
            return
    copied = plain_decode(tmp_path / "out.mp4")[first : first + len(frames)]
    assert all(np.array_equal(a, whole[n]) for a, n in zip(copied, frames, strict=True))
