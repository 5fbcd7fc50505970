"""Damage gives an error or a mask, never a wrong frame, and stays within its GOP."""

import logging
import random

import pytest
import torch

import paimon_video as pv
from tests.support import clips, tables
from tests.support.truth import assert_frames, plain_decode


def damaged(tmp_path, name, packet, how):
    """Return a table of a copy of the clip in which one packet is overwritten."""
    data = bytearray(clips.clip(name).read_bytes())
    position, size, _ = tables.packet_ranges(clips.clip(name))[packet]
    position += 4 if name.endswith((".mkv", ".webm")) else 0  # The header of the block.
    noise = random.Random(packet).randbytes(size)
    start, fill = {"zeros": (0, bytes(size)), "noise": (0, noise), "tail": (10, bytes(size))}[how]
    data[position + start : position + size] = fill[start:]
    (tmp_path / name).write_bytes(data)
    count = len(plain_decode(clips.clip(name)))
    return tables.added_by_pypaimon(tmp_path / "lake", (tmp_path / name, count))


@pytest.mark.parametrize("how", ["zeros", "noise"])
@pytest.mark.parametrize(
    ("name", "packet", "gop"),
    [
        ("h264_bpyramid.mp4", 0, range(12)),
        ("h264_bpyramid.mp4", 24, range(24, 36)),
        ("h264_bpyramid.mp4", 25, range(24, 36)),
        ("h264_bpyramid.mp4", 27, range(24, 36)),
        ("h264.mkv", 0, range(12)),
        ("odd_size.mp4", 0, range(12)),
        ("vp8.webm", 13, range(12, 24)),
        ("h264.mkv", 25, range(24, 36)),
        ("h264_bframes.avi", 25, range(24, 36)),
        ("hevc_open_gop.mp4", 15, range(14, 28)),
        ("av1_gop2.mp4", 20, range(20, 22)),
        ("odd_size.mp4", 26, range(24, 36)),
    ],
)
def test_damage_stays_in_its_gop(tmp_path, backend, name, packet, gop, how):
    table = damaged(tmp_path, name, packet, how)
    dataset, bad = tables.single_frames(table, backend), set()
    for number in random.Random(0).sample(range(len(dataset)), len(dataset)):
        try:
            assert_frames(dataset[number]["video"], clips.clip(name), [number])
        except pv.PaimonVideoError as error:
            assert f"column 'video', episode_index 0, frame_index {number}" in str(error)
            bad.add(number)
    assert bad and bad <= set(gop)

    for number, sample in enumerate(tables.single_frames(table, backend, on_error="mask")[:]):
        assert sample["video_is_bad"].tolist() == [number in bad]
        if number in bad:
            assert not sample["video"][0].any()
        else:
            assert_frames(sample["video"], clips.clip(name), [number])


def test_damage_that_the_decoder_conceals_is_reported(tmp_path, backend):
    dataset = tables.single_frames(damaged(tmp_path, "h264_bpyramid.mp4", 25, "tail"), backend)
    for number in (25, 26, 28, 35):  # 25 and 26 are shown before the damaged picture.
        with pytest.raises(pv.PaimonVideoError, match="damaged"):
            dataset[number]
    assert_frames(dataset[24]["video"], clips.clip("h264_bpyramid.mp4"), [24])


def test_masking_is_logged_once_for_each_video(tmp_path, caplog):
    dataset = tables.single_frames(damaged(tmp_path, "av1_gop2.mp4", 20, "zeros"), on_error="mask")
    with caplog.at_level(logging.WARNING, "paimon_video"):
        dataset[20], dataset[21], dataset[20]
    assert len([record for record in caplog.records if record.name == "paimon_video"]) == 1


def test_more_rows_than_frames(tmp_path):
    path = clips.clip("bt709.mp4")
    dataset = tables.single_frames(tables.added_by_pypaimon(tmp_path, (path, 62)))
    assert_frames(dataset[59]["video"], path, [59])
    with pytest.raises(pv.PaimonVideoError, match=r"frame_index 60.*only 60 frames"):
        dataset[60]


def test_bytes_that_are_no_video(tmp_path):
    (tmp_path / "text.mp4").write_text("not a video\n" * 100)
    table = tables.added_by_pypaimon(
        tmp_path, (tmp_path / "text.mp4", 3), (clips.clip("bt709.mp4"), 3)
    )
    with pytest.raises(pv.PaimonVideoError, match=r"episode_index 0.*not a video"):
        tables.single_frames(table)[0]
    sample = tables.single_frames(table, on_error="mask", output="tensors", window_size=3)[0]
    assert torch.equal(sample["video"], torch.zeros(3, 3, 64, 96, dtype=torch.uint8))
    assert sample["video_is_bad"].all()


def test_video_cut_short(tmp_path, backend):
    path = clips.clip("moov_at_start.mp4")
    (tmp_path / "cut.mp4").write_bytes(path.read_bytes()[: tables.packet_ranges(path)[36][0] + 5])
    table = tables.added_by_pypaimon(tmp_path, (tmp_path / "cut.mp4", 60), (path, 60))
    dataset = tables.single_frames(table, backend)
    assert_frames(dataset[35]["video"], path, [35])
    with pytest.raises(pv.PaimonVideoError, match="cut short"):
        dataset[36]


def test_a_missing_pack_is_never_masked(tmp_path):
    dataset = tables.single_frames(
        tables.imported(tmp_path, clips.clip("bt709.mp4")), on_error="mask"
    )
    next(tmp_path.rglob("*.video")).unlink()
    with pytest.raises(pv.PaimonVideoError, match=r"episode_index 0.*missing") as caught:
        dataset[0]
    assert isinstance(caught.value, FileNotFoundError)


def test_null_frames(tmp_path):
    path = clips.clip("bt709.mp4")
    table = tables.video_table(tmp_path)
    table.add({**tables.keys(0, 4), "video": tables.cells(path, [0, None, None, 3])})
    dataset = tables.single_frames(table, window_size=2, frame_metadata=True)
    assert dataset[0]["video"][1] is None and dataset[1]["video"] == [None, None]
    assert dataset[0]["video_frame_index"].tolist() == [0, -1]
    with pytest.raises(pv.PaimonVideoError, match=r"frame_index 1.*NULL"):
        tables.single_frames(table, window_size=2, output="tensors")[0]
    masked = tables.single_frames(table, window_size=2, output="tensors", on_error="mask")
    assert [s["video_is_bad"].tolist() for s in masked[:]] == [[0, 1], [1, 1], [1, 0]]
    assert masked[1]["video"].shape == (2, 3, 64, 96) and not masked[1]["video"].any()
