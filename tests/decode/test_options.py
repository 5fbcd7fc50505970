"""Sizes and modes."""

import av
import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import paimon_video as pv
from tests.support import awkward, clips, tables
from tests.support.needs import HAS_OLD_PYAV
from tests.support.sounds import ffmpeg
from tests.support.truth import decoded_frames, plain_decode


def frame_of(tmp_path, path, number, **options):
    dataset = tables.single_frames(tables.imported(tmp_path, path), decode=pv.Decode(**options))
    return dataset[number]["video"][0]


@pytest.mark.parametrize("name", ["bt709.mp4", "full_range.mp4", "rotation_90.mp4", "odd_size.mp4"])
@pytest.mark.parametrize("size", [(32, 48), (17, 23), (100, 100)])
def test_resize_is_antialiased(tmp_path, backend, name, size):
    path = clips.clip(name)
    frame = frame_of(tmp_path, path, 7, size=size, backend=backend)
    whole = torch.from_numpy(plain_decode(path)[7]).float()
    truth = interpolate(whole[None], size, mode="bilinear", antialias=True)[0]
    assert frame.shape == truth.shape
    assert (frame - truth).abs().mean() < (3.5 if HAS_OLD_PYAV else 3)


@pytest.mark.parametrize(("stored", "bound"), [("320x240", 4), ("64x48", 11), ("32x32", 20)])
def test_resizing_colour_bars_stays_within_the_stated_bound(tmp_path, stored, bound):
    ffmpeg(
        "-f",
        "lavfi",
        "-i",
        f"testsrc=s={stored}:d=0.1",
        "-pix_fmt",
        "yuv420p",
        path := tmp_path / "a.mp4",
    )
    table, whole = tables.imported(tmp_path, path), torch.from_numpy(plain_decode(path)[0]).float()
    for size in ((8, 8), (17, 23), (32, 48), (224, 224)):
        frame = pv.FrameReader(table, decode=pv.Decode(size=size)).read(0, [0])["video"]
        assert (
            frame - interpolate(whole[None], size, mode="bilinear", antialias=True)
        ).abs().mean() < bound


@pytest.mark.parametrize(
    ("name", "shape"), [("bt709.mp4", (32, 48)), ("rotation_90.mp4", (48, 32))]
)
def test_int_size_is_the_shorter_side(tmp_path, name, shape):
    assert frame_of(tmp_path, clips.clip(name), 0, size=32).shape == (3, *shape)


@pytest.mark.parametrize("name", ["bt601.mp4", "gray.mp4", "rotation_90.mp4"])
def test_gray(tmp_path, backend, name):
    frame = frame_of(tmp_path, clips.clip(name), 5, mode="gray", backend=backend)
    assert np.array_equal(frame, plain_decode(clips.clip(name), "gray")[5])


def test_raw_keeps_16_bit_depth_and_resizes_by_nearest(tmp_path, backend):
    rgb = awkward.picture(20, 96, 64).astype(np.uint16)
    truth = (rgb[..., 0] * 256 + rgb[..., 1])[None]
    path = clips.clip("ffv1_gray16.mkv")
    frame = frame_of(tmp_path, path, 20, mode="raw", backend=backend)
    assert frame.dtype == torch.uint16
    assert np.array_equal(frame, truth)
    small = frame_of(tmp_path, path, 20, mode="raw", backend=backend, size=(21, 40))
    nearest = interpolate(torch.from_numpy(truth)[None].float(), (21, 40), mode="nearest-exact")
    assert np.array_equal(small, nearest[0])


def test_raw_yuv_repeats_chroma(tmp_path, backend):
    path = clips.clip("bt709.mp4")
    stored = next(decoded_frames(path)).to_ndarray().ravel()
    frame = frame_of(tmp_path, path, 0, mode="raw", backend=backend).numpy()
    assert np.array_equal(np.r_[frame[0].ravel(), frame[1:, 1::2, ::2].ravel()], stored)


@pytest.mark.parametrize("name", ["ffv1_rgb.mkv", "raw_bgr.avi", "png.mov", "h264_rgb.mp4"])
def test_raw_rgb_is_in_rgb_order(tmp_path, backend, name):
    frame = frame_of(tmp_path, clips.clip(name), 3, mode="raw", backend=backend)
    assert np.array_equal(frame, plain_decode(clips.clip(name))[3])


@pytest.mark.skipif(HAS_OLD_PYAV, reason="refused under PyAV 15")
def test_raw_keeps_palette_indexes(tmp_path, backend):
    with av.open(str(clips.clip("palette.avi"))) as container:
        indexes, _ = next(container.decode(video=0)).to_ndarray()
    frame = frame_of(tmp_path, clips.clip("palette.avi"), 0, mode="raw", backend=backend)
    assert np.array_equal(frame[0], indexes)


@pytest.mark.parametrize("output", ["lists", "tensors"])
def test_change_of_resolution_in_a_window_needs_size(tmp_path, output):
    table = tables.imported(tmp_path, clips.clip("resolution_change.mp4"))
    dataset = tables.single_frames(table, window_size=4, output=output)
    assert [sample["video"][0].shape[1] for sample in dataset.__getitems__([0, 30])] == [64, 80]
    with pytest.raises(pv.PaimonVideoError, match=r"resolution.*size="):
        dataset[22]
    resized = tables.single_frames(table, window_size=4, decode=pv.Decode(size=(8, 8)))
    assert {frame.shape for frame in resized[22]["video"]} == {(3, 8, 8)}


@pytest.mark.parametrize(
    "options",
    [{"backend": "decord"}, {"mode": "RGB"}, {"size": 0}, {"size": (1, 2, 3)}, {"size": 2.5}],
)
def test_bad_options_are_named(options):
    with pytest.raises(pv.PaimonVideoError, match=next(iter(options))) as caught:
        pv.Decode(**options)
    assert isinstance(caught.value, ValueError)
