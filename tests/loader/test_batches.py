import os
import signal
import threading

import numpy as np
import pytest
import torch

import paimon_video as pv
from tests.support import clips, tables
from tests.support.truth import assert_frames

PATHS = [clips.clip(name) for name in ("h264_open_gop.mp4", "av1_gop2.mp4", "hevc_radl.mp4")]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rows = {"action": np.arange(120, dtype=np.float32).reshape(60, 2), "task": ["pick"] * 60}
    episodes = [pv.Episode({"video": path}, rows) for path in PATHS]
    return tables.imported(tmp_path_factory.mktemp("loader"), *episodes)


def windows(table, **arguments):
    return pv.ContiguousWindowDataset(table, **{"window_size": 3, "stride": 2, **arguments})


def order(loader):
    return [
        key
        for batch in loader
        for key in zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
    ]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
def test_every_sample_once_with_the_right_frames(table, backend, shuffle, threads):
    dataset = windows(table, decode=pv.Decode(backend=backend), frame_metadata=True)
    loader = pv.WindowLoader(dataset, 8, shuffle=shuffle, threads=threads)
    batches = list(loader)
    assert len(batches) == len(loader) == 11
    for batch in batches:
        assert batch["task"] == [["pick"] * 3] * len(batch["video"])
        assert batch["video"].is_contiguous() and batch["action"].dtype == torch.float32
        for n, (episode, first) in enumerate(order([batch])):
            assert_frames(batch["video"][n], PATHS[episode], range(first, first + 3))
            assert batch["action"][n, :, 0].tolist() == [2 * first, 2 * first + 2, 2 * first + 4]
            assert batch["video_frame_index"][n].tolist() == [first, first + 1, first + 2]
    everything = [(episode, first) for episode in range(3) for first in range(0, 58, 2)]
    assert sorted(order(batches)) == everything
    assert (order(batches) == everything) != bool(shuffle)


def test_order_depends_on_seed_and_epoch_alone(table):
    dataset = windows(table, columns="action")
    loader = pv.WindowLoader(dataset, 8, shuffle=True, seed=1, threads=1)
    first, second = order(loader), order(loader)
    assert first != second
    other = pv.WindowLoader(dataset, 8, shuffle=True, seed=1, threads=3)
    other.set_epoch(1)
    assert order(other) == second
    assert order(pv.WindowLoader(dataset, 8, shuffle=True, seed=2)) != first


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
