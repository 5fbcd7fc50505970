"""All that the engine needs from a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from paimon_video.loading.functions import Functions
from paimon_video.loading.reader import RowReader
from paimon_video.options import Augment
from paimon_video.sampling.samples import Samples

BLOB_PARALLELISM = 64


class Labels(NamedTuple):
    """The texts that a column of numbers stands for."""

    column: str
    texts: Mapping[int, str]


@dataclass(frozen=True)
class SampleFormat:
    """What a sample looks like, once its rows are known. The names are the dataset's arguments."""

    output: Literal["lists", "tensors"] = "tensors"
    keys: bool = False  # Whether it has its anchor's group and order keys.
    frame_metadata: bool = False
    augment: Augment | None = None
    pad_values: Mapping[str, Any] = field(default_factory=dict)
    functions: Functions = field(default_factory=Functions)
    blob_parallelism: int = BLOB_PARALLELISM
    tasks: Labels | None = None


class SampleSource(NamedTuple):
    """A table's rows, which of them make each sample, and what a sample looks like."""

    reader: RowReader
    samples: Samples
    format: SampleFormat
