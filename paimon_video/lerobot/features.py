"""LeRobot's features as Arrow columns, with the types that pypaimon's importer gives them."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from paimon_video.errors import DataError
from paimon_video.lerobot.depth import Depth
from paimon_video.table.values import to_numpy

Feature = dict[str, Any]
Features = Mapping[str, Feature]

# Every dataset has these.
BOOKKEEPING = {
    "timestamp": "float32",
    "frame_index": "int64",
    "episode_index": "int64",
    "index": "int64",
    "task_index": "int64",
}

# Paimon has no unsigned or half types.
_WIDENED = {"uint8": "int16", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
_WIDENED |= {"float16": "float32", "boolean": "bool"}
_NUMBERS = {"bool", "int8", "int16", "int32", "int64", "float32", "float64", *_WIDENED}


def of_kind(features: Features, *dtypes: str) -> list[str]:
    return [name for name, feature in features.items() if feature["dtype"] in dtypes]


def numeric(features: Features) -> list[str]:
    return of_kind(features, *_NUMBERS)


def shape_of(feature: Feature) -> tuple[int, ...]:
    """Return the shape of one row's value. LeRobot writes a scalar's as [1]."""
    shape = tuple(feature["shape"])
    return () if shape == (1,) else shape


def language_type(name: str, call: pa.DataType) -> pa.DataType:
    """`call` is the type of a tool call, which is JSON text."""
    text = pa.string()
    when = [("timestamp", pa.float32())] * (name == "language_persistent")
    said = [("role", text), ("content", text), ("style", text)]
    return pa.list_(pa.struct([*said, *when, ("camera", text), ("tool_calls", pa.list_(call))]))


def array_type(dtype: str, shape: tuple[int, ...]) -> pa.DataType:
    kind = pa.from_numpy_dtype(np.dtype(dtype))
    for depth, size in enumerate(reversed(shape)):
        kind = pa.list_(kind, -1 if depth else size)
    return kind


def _type_of(name: str, feature: Feature) -> pa.DataType:
    dtype, shape = str(feature["dtype"]), shape_of(feature)
    if dtype in ("image", "video"):
        return pa.large_binary()
    if dtype == "language":
        return language_type(name, pa.string())
    if dtype == "string" and not shape:
        return pa.string()
    if dtype in _NUMBERS:
        return array_type(_WIDENED.get(dtype, dtype), shape)
    raise DataError(f"The feature {name!r} is {dtype} of shape {list(shape)}, which is not known.")


def schema_of(features: Features) -> pa.Schema:
    fields = []
    for name, feature in features.items():
        shape, names = (
            json.dumps(feature.get(key), ensure_ascii=False, sort_keys=True, separators=(",", ":"))
            for key in ("shape", "names")
        )
        description = f"LeRobot dtype={feature['dtype']}, shape={shape}, names={names}"
        is_optional = feature["dtype"] == "language"
        kind = _type_of(name, feature)
        fields.append(pa.field(name, kind, is_optional, {"description": description}))
    return pa.schema(fields)


def to_arrow(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    """Return `[N, ...]` numbers as N values of the nested type `kind`."""
    if values.ndim == 1:
        return pa.array(values).cast(kind)
    inner = to_arrow(values.reshape(-1, *values.shape[2:]), kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(inner, type=kind)
    return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values.shape[1], inner, kind)


def conform(values: pa.Array, feature: Feature, kind: pa.DataType) -> pa.Array:
    """Return what a Parquet file holds as `kind`, or raise a ValueError that says why not."""
    values = getattr(values, "storage", values)  # Hugging Face's arrays are extension types.
    if feature["dtype"] not in _NUMBERS:
        if values.null_count and feature["dtype"] != "language":
            raise ValueError("holds a NULL")
        return values.cast(kind)
    numbers, shape = to_numpy(values), shape_of(feature)
    if numbers is None:
        raise ValueError("holds a NULL, or values of different lengths")
    if numbers.dtype.kind not in "biuf" or numbers.size != len(values) * math.prod(shape):
        raise ValueError(
            f"holds {numbers.dtype} of shape {list(numbers.shape[1:]) or [1]}, "
            f"not {feature['dtype']} of shape {feature['shape']}"
        )
    return to_arrow(numbers.reshape(len(values), *shape), kind)


def differences(ours: Features, theirs: Features) -> list[str]:
    """Return what keeps rows with the features `theirs` out of a table with `ours`."""
    found = [f"only the table has {name!r}" for name in ours if name not in theirs]
    found += [f"only the dataset has {name!r}" for name in theirs if name not in ours]
    for name in (name for name in ours if name in theirs):
        mine, other = (
            {key: each[name].get(key) for key in ("dtype", "shape")}
            | {"depth": Depth.of(each[name])}
            # A camera's axes have had several names. A vector's names give its values meaning.
            | {"names": each[name]["dtype"] in _NUMBERS and each[name].get("names")}
            for each in (ours, theirs)
        )
        found += [
            f"{name!r} has {key} {mine[key]} in the table and {other[key]} in the dataset"
            for key in mine
            if mine[key] != other[key]
        ]
    return found
