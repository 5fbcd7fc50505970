"""Where a job stands, as the plain JSON that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from paimon_video import checks
from paimon_video.entries import Entries
from paimon_video.errors import ArgumentError
from paimon_video.loading.source import SampleSource
from paimon_video.sampling.lanes import Lanes
from paimon_video.sampling.order import Shuffle, Stage

VERSION = 1
_MOST_RANKS = 1 << 20


@dataclass
class Position:
    seed: int
    epoch: int
    stages: list[Stage] = field(default_factory=list)


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def identity(source: SampleSource) -> dict[str, Any]:
    """Return what must be the same for a sample's number to mean the same rows."""
    index = source.reader.index
    sequences = index.sequences
    return {
        "table": index.name,
        "snapshot_id": index.snapshot_id,
        # Ids are used again after a rollback, and this name never is.
        "snapshot": _digest(str(index.snapshot.delta_manifest_list)),
        "windows": {"keys": [index.group_key, index.order_key], **source.samples.settings()},
        "samples": len(source.samples),
        "rows": _digest(
            [
                [str(key) for key in sequences.keys.to_pylist()],
                sequences.first_orders.tolist(),
                sequences.lengths.tolist(),
            ]
        ),
    }


def save(position: Position, shuffle: Shuffle, own: Mapping[str, Any]) -> dict[str, Any]:
    stages = [
        {**stage._asdict(), "lanes": stage.lanes and stage.lanes._asdict()}
        for stage in position.stages
    ]
    order = {"shuffle": shuffle, "seed": position.seed, "epoch": position.epoch, "stages": stages}
    return {"version": VERSION, **own, "windows": dict(own["windows"]), **order}


def load(saved: Mapping[str, Any], shuffle: Shuffle, own: Mapping[str, Any]) -> Position:
    state = Entries(saved, "The state from WindowLoader.state_dict()", ArgumentError)
    if state.any("version") != VERSION:
        raise ArgumentError(
            f"This loader state has version {state.any('version')!r}, but this release reads "
            f"version {VERSION}. Upgrade paimon_video."
        )
    _check_same(state, shuffle, own)
    stages = (
        Entries(stage, "A stage of the state", ArgumentError) for stage in state.of("stages", list)
    )
    return Position(
        checks.integer(state.any("seed"), "The state's seed", 0),
        checks.integer(state.any("epoch"), "The state's epoch", 0),
        [_stage(stage, shuffle, own["samples"]) for stage in stages],
    )


def _check_same(state: Entries, shuffle: Shuffle, own: Mapping[str, Any]) -> None:
    if state.any("snapshot") != own["snapshot"]:
        number = state.any("snapshot_id")
        raise ArgumentError(
            f"The state was saved at snapshot {number} of {state.any('table')}, but this "
            f"dataset reads another one: snapshot {own['snapshot_id']} of {own['table']}. Build it "
            f"from table.scan(snapshot_id={number}), or from a tag on that snapshot. "
            "If that snapshot was rolled back or has expired, start afresh with set_epoch()."
        )
    for name, value in own["windows"].items():
        if (theirs := state.object("windows").any(name)) != value:
            saved = f"{name}={theirs!r}, not {value!r}"
            raise ArgumentError(
                "The state was saved with other window settings: "
                f"{'other columns or offsets' if name == 'offsets' else saved}. "
                "Build the dataset with the arguments of the run that saved it."
            )
    if state.any("rows") != own["rows"]:
        raise ArgumentError(
            f"The state was saved over other rows ({state.any('samples')} windows; this dataset "
            f"has {own['samples']}). Use the filter and gaps= of the run that saved it."
        )
    if state.any("shuffle") != shuffle:
        raise ArgumentError(
            f"The state was saved with shuffle={state.any('shuffle')!r}. Pass that to the loader."
        )


def _stage(saved: Entries, shuffle: Shuffle, samples: int) -> Stage:
    lanes = None
    if shuffle == "local" and saved.any("lanes"):
        lanes = Lanes(*(saved.object("lanes").whole(name, 1) for name in Lanes._fields))
    return Stage(
        world_size=saved.whole("world_size", 1, _MOST_RANKS),
        batch_size=saved.whole("batch_size", 1),
        drop_last=bool(saved.any("drop_last")),
        lanes=lanes,
        batches=saved.whole("batches", 0, samples),
    )
