"""Where a job stands, as the plain JSON that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import xxhash

from paimon_video import checks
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


def load(state: Mapping[str, Any], shuffle: Shuffle, own: Mapping[str, Any]) -> Position:
    try:
        if state["version"] != VERSION:
            raise ArgumentError(
                f"This loader state has version {state['version']!r}, but this release reads "
                f"version {VERSION}. Upgrade paimon_video."
            )
        _check_same(state, shuffle, own)
        return Position(
            checks.integer(state["seed"], "The state's seed", 0),
            checks.integer(state["epoch"], "The state's epoch", 0),
            [_stage(stage, shuffle, own["samples"]) for stage in state["stages"]],
        )
    except (KeyError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"This is no state from WindowLoader.state_dict(): {error!r}."
        ) from None


def _check_same(state: Mapping[str, Any], shuffle: Shuffle, own: Mapping[str, Any]) -> None:
    if state["snapshot"] != own["snapshot"]:
        raise ArgumentError(
            f"The state was saved at snapshot {state['snapshot_id']} of {state['table']}, but this "
            f"dataset reads another one: snapshot {own['snapshot_id']} of {own['table']}. Build it "
            f"from table.scan(snapshot_id={state['snapshot_id']}), or from a tag on that snapshot. "
            "If that snapshot was rolled back or has expired, start afresh with set_epoch()."
        )
    for name, value in own["windows"].items():
        if state["windows"][name] != value:
            saved = f"{name}={state['windows'][name]!r}, not {value!r}"
            raise ArgumentError(
                "The state was saved with other window settings: "
                f"{'other columns or offsets' if name == 'offsets' else saved}. "
                "Build the dataset with the arguments of the run that saved it."
            )
    if state["rows"] != own["rows"]:
        raise ArgumentError(
            f"The state was saved over other rows ({state['samples']} windows; this dataset has "
            f"{own['samples']}). Use the filter and gaps= of the run that saved it."
        )
    if state["shuffle"] != shuffle:
        raise ArgumentError(
            f"The state was saved with shuffle={state['shuffle']!r}. Pass that to the loader."
        )


def _stage(saved: Mapping[str, Any], shuffle: Shuffle, samples: int) -> Stage:
    def number(source: Mapping[str, Any], name: str, minimum: int = 1, most: int = 2**48) -> int:
        value = checks.integer(source[name], f"The state's {name}", minimum)
        if value > most:
            raise ArgumentError(f"The state's {name} is {value}, which cannot be right.")
        return value

    lanes = saved["lanes"] if shuffle == "local" else None
    return Stage(
        world_size=number(saved, "world_size", most=_MOST_RANKS),
        batch_size=number(saved, "batch_size"),
        drop_last=bool(saved["drop_last"]),
        lanes=lanes and Lanes(*(number(lanes, name) for name in Lanes._fields)),
        batches=number(saved, "batches", 0, samples),
    )
