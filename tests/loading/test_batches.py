import os
import signal
import threading

import numpy as np
import pytest
import torch

import paimon_video as pv
from tests.support import clips, tables
from tests.support.tables import keys_in
from tests.support.truth import assert_frames

PATHS = [clips.clip(name) for name in ("h264_open_gop.mp4", "av1_gop2.mp4", "hevc_radl.mp4")]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = {"action": np.arange(120, dtype=np.float32).reshape(60, 2), "task": ["pick"] * 60}
    episodes = [pv.Episode({"video": path}, rows) for path in PATHS]
    return tables.imported(tmp_path_factory.mktemp("loader"), *episodes)


def windows(table, **arguments):
    return pv.ContiguousWindowDataset(table, **{"window_size": 3, "stride": 2, **arguments})


@pytest.mark.parametrize("shuffle", [False, True, "local"])
@pytest.mark.parametrize("threads", [1, 4])
def test_every_sample_once_with_the_right_frames(table, backend, shuffle, threads):
    dataset = windows(table, decode=pv.Decode(backend=backend), frame_metadata=True)
    loader = pv.WindowLoader(dataset, 8, shuffle=shuffle, threads=threads)
    batches = list(loader)
    assert len(batches) == len(loader) == 11
    for batch in batches:
        assert batch["task"] == [["pick"] * 3] * len(batch["video"])
        assert batch["video"].is_contiguous() and batch["action"].dtype == torch.float32
        for n, (episode, first) in enumerate(keys_in([batch])):
            assert_frames(batch["video"][n], PATHS[episode], range(first, first + 3))
            assert batch["action"][n, :, 0].tolist() == [2 * first, 2 * first + 2, 2 * first + 4]
            assert batch["video_frame_index"][n].tolist() == [first, first + 1, first + 2]
    everything = [(episode, first) for episode in range(3) for first in range(0, 58, 2)]
    assert sorted(keys_in(batches)) == everything
    assert (keys_in(batches) == everything) != bool(shuffle)


def test_order_depends_on_seed_and_epoch_alone(table):
    dataset = windows(table, columns="action")
    loader = pv.WindowLoader(dataset, 8, shuffle=True, seed=1, threads=1)
    first, second = keys_in(loader), keys_in(loader)
    assert first != second
    other = pv.WindowLoader(dataset, 8, shuffle=True, seed=1, threads=3)
    other.set_epoch(1)
    assert keys_in(other) == second
    assert keys_in(pv.WindowLoader(dataset, 8, shuffle=True, seed=2)) != first


def test_drop_last(table):
    loader = pv.WindowLoader(windows(table, columns="action"), 8, drop_last=True)
    assert [len(batch["action"]) for batch in loader] == [8] * len(loader) == [8] * 10
    with pytest.raises(pv.PaimonVideoError, match="no batch"):
        pv.WindowLoader(windows(table), 100, drop_last=True)


@pytest.mark.parametrize("output", ["lists", "tensors"])
def test_results_of_transforms_and_adapter_are_collated(table, output):
    transforms = {"video": lambda frames: [frame[:, :8] for frame in frames], "task": len}
    plain = next(iter(pv.WindowLoader(windows(table), 4)))
    dataset = windows(table, column_transforms=transforms, output=output)
    batch = next(iter(pv.WindowLoader(dataset, 4)))
    assert torch.equal(batch["video"], plain["video"][..., :8, :])
    assert torch.equal(batch["action"], plain["action"]) and batch["task"].tolist() == [3] * 4

    dataset = windows(table, adapter=lambda s: (s["video"], {"t": s["task"][0]}), output=output)
    video, rest = next(iter(pv.WindowLoader(dataset, 4)))
    assert torch.equal(video, plain["video"]) and rest == {"t": ["pick"] * 4}


def test_a_batch_of_two_resolutions_needs_size(tmp_path):
    table = tables.imported(tmp_path, clips.clip("bt709.mp4"), clips.clip("odd_size.mp4"))
    with pytest.raises(pv.PaimonVideoError, match="size="):
        list(pv.WindowLoader(tables.single_frames(table), 120))


def leave_by_break(table):
    for _ in pv.WindowLoader(windows(table), 2, shuffle=True, threads=3):
        break


def leave_by_own_exception(table):
    for _ in pv.WindowLoader(windows(table), 2, threads=3):
        raise ZeroDivisionError


def leave_by_exception_in_a_thread(table):
    list(pv.WindowLoader(windows(table, adapter=lambda sample: 1 / 0), 2, threads=3))


def leave_by_ctrl_c(table):
    def press_once(sample):
        if sample["episode_index"] == 1 and sample["frame_index"] == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return sample

    list(pv.WindowLoader(windows(table, adapter=press_once), 2, threads=3))


@pytest.mark.parametrize(
    ("leave", "expected"),
    [
        (leave_by_break, type(None)),
        (leave_by_own_exception, ZeroDivisionError),
        (leave_by_exception_in_a_thread, ZeroDivisionError),
        (leave_by_ctrl_c, KeyboardInterrupt),
    ],
)
def test_no_thread_is_left_behind(table, leave, expected):
    before, caught = set(threading.enumerate()), None
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        leave(table)
    except BaseException as error:
        caught = error  # Its traceback keeps the frames alive, as a notebook's would.
    finally:
        signal.signal(signal.SIGINT, previous)
    assert isinstance(caught, expected)
    assert set(threading.enumerate()) <= before


def test_batches_that_are_kept_are_never_reused(table):
    dataset = windows(table, columns="video", decode=pv.Decode(size=(256, 256)))
    kept = []
    for number, batch in enumerate(pv.WindowLoader(dataset, 4)):
        if number % 3 == 0:  # Only a view survives, and only of some.
            kept.append((batch["video"][1].numpy(), batch["video"][1].clone()))
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_stats(table):
    loader = pv.WindowLoader(windows(table, stride=3), 8, threads=1)
    list(loader)
    stats = loader.stats(reset=True)
    assert (stats["samples"], stats["batches"], stats["frames_delivered"]) == (60, 8, 180)
    assert 1 <= stats["decoded_per_delivered"] == stats["frames_decoded"] / 180 < 1.1
    packets = sum(size for path in PATHS for _, size, _ in tables.packet_ranges(path))
    assert stats["bytes_read"] >= packets and stats["read_requests"] >= 3
    assert 0 < stats["wait_seconds"] <= stats["seconds"]
    assert stats["samples_per_second"] == pytest.approx(60 / stats["seconds"])
    assert loader.stats()["samples"] == loader.stats()["bytes_read"] == 0


def test_batches_arrive_on_the_device(table):
    batch = next(iter(pv.WindowLoader(windows(table), 4, device="meta")))
    assert batch["video"].is_meta and batch["frame_index"].is_meta and batch["task"][0][0] == "pick"
    with pytest.raises(pv.PaimonVideoError, match="no torch device"):
        pv.WindowLoader(windows(table), 4, device="gpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_refused(table):
    with pytest.raises(pv.PaimonVideoError, match="no CUDA GPU"):
        pv.WindowLoader(windows(table), 4, device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_on_cuda_equal_those_on_the_cpu(table):
    loaders = (pv.WindowLoader(windows(table), 4, device=device) for device in ("cuda", None))
    for there, here in zip(*loaders, strict=True):
        assert there["video"].is_cuda and torch.equal(there["video"].cpu(), here["video"])
