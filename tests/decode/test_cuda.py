"""The GPU path: on a GPU where there is one, and everywhere with the CPU standing in for it."""

import re

import pytest
import torch
from torch.utils.data import DataLoader

import paimon_video as pv
from paimon_video.decode import cuda
from tests.support import awkward, clips, tables
from tests.support.needs import has_torchcodec, need

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_gpu)])
def device_type(request, monkeypatch):
    need(has_torchcodec(), "torchcodec and FFmpeg's shared libraries")
    if request.param == "cuda":
        return "cuda"
    monkeypatch.setattr(cuda, "resolve", lambda device: "cpu:0")
    monkeypatch.setattr("paimon_video.options._DEVICES", re.compile(".*"))
    from torchcodec.decoders import ColorConverter

    on_the_cpu = "paimon_video.decode.torchcodec.ColorConverter"
    monkeypatch.setattr(on_the_cpu, lambda device: ColorConverter(device="cpu"))
    return "cpu"


@pytest.mark.parametrize("rotation", [0, 90])
@pytest.mark.parametrize("options", [{}, {"size": (96, 128)}, {"mode": "gray"}], ids=str)
def test_frames_stay_on_the_device_and_match_the_cpu(tmp_path, device_type, rotation, options):
    awkward.encode(tmp_path / "a.mp4", awkward.Clip(size=(256, 192), frames=30, rotation=rotation))
    table = tables.imported(tmp_path, tmp_path / "a.mp4")

    def batches(device):
        dataset = tables.single_frames(
            table,
            window_size=4,
            boundary="pad",
            pad_values={"video": 0},
            decode=pv.Decode(device=device, **options),
            augment=pv.Augment(crop=64, flip=0.5, mean=0.5, std=0.5, layout="CTHW"),
        )
        return list(pv.WindowLoader(dataset, 8, shuffle="local"))

    for there, here in zip(batches("cuda"), batches("cpu"), strict=True):
        assert there["video"].device.type == device_type
        assert there["video"].shape == here["video"].shape and there["video"].is_contiguous()
        assert (there["video"].cpu() - here["video"]).abs().mean() < 4 / 127.5


def test_falling_back_to_the_cpu_gets_one_warning(tmp_path, device_type, monkeypatch, caplog):
    if device_type == "cpu":
        monkeypatch.setattr(cuda, "_fallback", lambda source, device: "Video not supported")
    table = tables.imported(tmp_path, clips.clip("prores.mov"), clips.clip("huffyuv.avi"))
    tables.single_frames(table, decode=pv.Decode(device="cuda"))[:]
    assert caplog.text.count("NVDEC does not decode") == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_no_gpu_and_a_forked_worker_are_errors(tmp_path, monkeypatch):
    table = tables.imported(tmp_path, clips.clip("bt709.mp4"))
    with pytest.raises(pv.PaimonVideoError, match="needs a CUDA GPU"):
        tables.single_frames(table, decode=pv.Decode(device="cuda"))

    def as_after_a_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", as_after_a_fork)
    with pytest.raises(pv.PaimonVideoError, match="spawn"):
        cuda.resolve("cuda")


@needs_gpu
def test_a_real_forked_worker_is_an_error(tmp_path):
    table = tables.imported(tmp_path, clips.clip("bt709.mp4"))
    dataset = tables.single_frames(table, decode=pv.Decode(device="cuda"), output="tensors")
    with pytest.raises(pv.PaimonVideoError, match="spawn"):
        next(iter(DataLoader(dataset, num_workers=1, multiprocessing_context="fork")))


@pytest.mark.parametrize("options", [{"backend": "pyav"}, {"mode": "raw"}])
def test_options_that_need_the_cpu(options):
    with pytest.raises(pv.PaimonVideoError, match="need device='cpu'"):
        pv.Decode(device="cuda", **options)
