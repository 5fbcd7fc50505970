"""A transform reaches every frame, however it is wrapped."""

import functools

import pytest
import torch
from torch import nn
from torchvision.transforms import v2

import paimon_video as pv
from tests.support import clips, tables
from tests.support.truth import plain_decode

CLIP = clips.clip("av1_gop2.mp4")


class Invert(v2.RandomInvert):
    pass


class Wrapper(nn.Module):
    def forward(self, frames):
        return v2.RandomInvert(1)(frames)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return tables.imported(tmp_path_factory.mktemp("transforms"), CLIP)


def truth():
    return torch.stack([torch.from_numpy(frame) for frame in plain_decode(CLIP)[:4]])


def first_windows(table, **arguments):
    dataset = tables.single_frames(table, window_size=4, **arguments)
    batch = next(iter(pv.WindowLoader(dataset, 2)))
    sample = dataset[0]
    assert sample["is_pad"].tolist() == batch["is_pad"][0].tolist() == [False] * 4
    return [torch.stack(list(sample["video"])), batch["video"][0]]


@pytest.mark.parametrize("output", ["lists", "tensors"])
@pytest.mark.parametrize(
    "transform",
    [
        nn.Sequential(v2.RandomInvert(1)),
        Invert(1),
        Wrapper(),
        v2.Compose([Invert(1)]),
        functools.partial(v2.functional.invert),
        lambda frames: v2.RandomInvert(1)(frames),
    ],
    ids=["sequential", "subclass", "module", "compose", "partial", "lambda"],
)
def test_a_column_transform(table, transform, output):
    for window in first_windows(table, column_transforms={"video": transform}, output=output):
        assert type(window) is torch.Tensor and torch.equal(window, 255 - truth())


@pytest.mark.parametrize("output", ["lists", "tensors"])
@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda sample: f(sample)])
def test_an_adapter(table, wrap, output):
    for window in first_windows(table, adapter=wrap(v2.RandomHorizontalFlip(1)), output=output):
        assert type(window) is torch.Tensor and torch.equal(window, truth().flip(-1))
