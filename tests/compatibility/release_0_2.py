"""The loaders whose states lie in tests/data/release_0_2, and how that folder was made."""

import itertools
import json
from pathlib import Path

import paimon_video as pv
from tests.support import robots, tables, toy

FOLDER = Path(__file__).parents[1] / "data/release_0_2"
CHOICES = {
    "uniform": {"batch_size": 2, "shuffle": True},
    "local": {"batch_size": 2, "shuffle": "local", "weights": "frame_index", "samples": 50},
    "apart": {"batch_size": {"a": 1, "b": 2}, "shuffle": "local", "balance": "episode_index"},
}


def loader(folder, name, world_size):
    table, window = folder / "default.db/robot", {"columns": robots.TOP, "window_size": 2}
    dataset = pv.ContiguousWindowDataset(table, **window)
    if name != "uniform":
        late = pv.ContiguousWindowDataset(table, anchors="frame_index > 2", **window)
        dataset = pv.Mixture({"a": dataset, "b": late}, weights={"a": 1, "b": 2})
    return pv.WindowLoader(dataset, seed=3, rank=1, world_size=world_size, **CHOICES[name])


def samples_in(batches):
    return [[batch.get("dataset"), *map(list, tables.keys_in([batch]))] for batch in batches]


def curated(folder):
    """Record a table with ids, and then edit a feature, a task and a new vector column."""
    episodes = [
        pv.Episode(
            {toy.CAMERA: map(toy.picture, (n, n + 1))}, {"shade": [n, n + 1]}, task="look", id=n
        )
        for n in (0, 2)
    ]
    table = pv.import_videos(episodes, folder / "default.db/curated", fps=10, progress=False)
    pv.pin(table, "recorded")
    edits = {"task": ["stare"], "shade": [9], "emb": [[0.5, 1.0]]}
    pv.set_columns(table, {"episode_index": [1], **edits})


if __name__ == "__main__":
    FOLDER.mkdir()
    curated(FOLDER)
    robots.imported(FOLDER, robots.V21)
    states = {}
    for name in CHOICES:
        before, after = loader(FOLDER, name, 2), loader(FOLDER, name, 3)
        list(itertools.islice(before, 2))
        after.load_state_dict(before.state_dict())
        list(itertools.islice(after, 1))
        states[name] = {"state": (state := after.state_dict())}
        after.load_state_dict(state)
        states[name]["rest"] = samples_in(after)
    (FOLDER / "states.json").write_text(json.dumps(states))
