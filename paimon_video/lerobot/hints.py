"""What a LeRobot table tells a reader: its rate, its images and its depth."""

from dataclasses import replace
from typing import Any

from paimon_video.errors import ArgumentError
from paimon_video.lerobot.depth import Depth, scale_of
from paimon_video.lerobot.metadata import Companions, feature_of, is_lerobot_table
from paimon_video.storage.paths import AllowedPaths
from paimon_video.table.query import Query
from paimon_video.table.selection import DecodeArgument, Selection, select


def rate_of(query: Query) -> float | None:
    """Return the rows a second, if the table states them."""
    return Companions(query.table).info["fps"] if is_lerobot_table(query.table) else None


def is_image_feature(query: Query, column: str) -> bool:
    feature = feature_of(query.table, column)
    return feature is not None and feature[0] == "image"


def select_features(
    query: Query,
    columns: Any,
    group_key: str,
    order_key: str,
    decode: DecodeArgument,
    expand: str | None,
    allowed_paths: AllowedPaths = None,
    *,
    keys: bool = False,
) -> Selection:
    """Like `select`, with the image and depth features of a LeRobot table known as such."""
    images = [name for name in query.columns if is_image_feature(query, name)]
    keys_and_decoding = group_key, order_key, decode, expand
    selection = select(query, columns, *keys_and_decoding, allowed_paths, keys=keys, images=images)
    decodes, depths = dict(selection.decodes), {}
    candidates = [
        name
        for name, options in decodes.items()
        if options.mode != "raw" and _has_one_channel(query, name) and is_lerobot_table(query.table)
    ]
    features = Companions(query.table).info["features"] if candidates else {}
    for name in candidates:
        if (depth := Depth.of(features.get(name, {}))) is None:
            continue
        if decodes[name].on_gpu:
            raise ArgumentError(
                f"The column {name!r} of {query.name} holds depth, which is decoded on the CPU. "
                "Give it a Decode of its own."
            )
        decodes[name] = replace(decodes[name], mode="raw", backend="pyav")
        depths[name] = scale_of(depth)
    return replace(selection, decodes=decodes, depths=depths)


def _has_one_channel(query: Query, column: str) -> bool:
    feature = feature_of(query.table, column)
    return feature is not None and (1 in feature[1] or len(feature[1]) == 2)
