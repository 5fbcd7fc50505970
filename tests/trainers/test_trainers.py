"""Real torchrun, Accelerate and Lightning, on two processes."""

import ast
import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

from tests.support import clips, ranks, tables
from tests.support.needs import need
from tests.support.programs import ROOT, prepared, run_page


def on_two_ranks(library, folder):
    need(importlib.util.find_spec(library), library)
    table = tables.repeated(folder, clips.clip("av1_gop2.mp4"), 5, 22)
    script = Path(__file__).with_name(f"with_{library}.py")
    ranks.torchrun(2, script, table.raw_table.table_path, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_accelerate_gives_each_epoch_whole(tmp_path):
    first, second = on_two_ranks("accelerate", tmp_path)
    for way in ("sampler", "loader", "dispatched"):
        assert first[way][0] != first[way][1]
        for epoch in range(2):
            seen = Counter(first[way][epoch] + second[way][epoch])
            assert set(seen) == set(range(110)) and seen.total() <= 112, way
    assert "Drop rank= and world_size=" in first["error"]


def test_lightning_resumes_from_any_checkpoint(tmp_path):
    both = on_two_ranks("lightning", tmp_path)
    for start in (0, 7, 14):
        keys = [key for seen in both for batch in seen["whole"][start : start + 7] for key in batch]
        assert sorted(keys) == list(range(110))
    for seen in both:
        for name, done in {"step=3": 3, "step=7": 7, "step=14": 14, "epoch=0": 7}.items():
            assert seen[name] == seen["whole"][done:], name


def test_code_of_the_docs(tmp_path, monkeypatch):
    need(all(map(importlib.util.find_spec, ("accelerate", "lightning"))), "the trainers extra")
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/distributed.md", prepared())
    names["accelerator"].load_state("checkpoint")  # It was saved at the epoch's last batch.
    assert not list(names["loader"]) and names["trainer"].global_step == 16


def test_the_torchrun_example_stops_and_resumes_on_another_world_size(tmp_path):
    table = tables.repeated(tmp_path, clips.clip("av1_gop2.mp4"), 5, 22)

    def train(processes, *arguments):
        places = table.raw_table.table_path, tmp_path / "checkpoint.pt"
        output = ranks.torchrun(processes, ROOT / "examples/distributed.py", *places, *arguments)
        return re.findall(r"rank (\d) epoch (\d) loss \S+ on (.*)", output)

    before = train(2, "--steps=10")
    assert Counter(rank for rank, _, _ in before) == {"0": 10, "1": 10}
    seen = {"0": Counter(), "1": Counter()}
    for _, epoch, keys in before + train(1):
        seen[epoch].update(map(tuple, ast.literal_eval(keys)))
    assert [(len(keys), keys.total()) for keys in seen.values()] == [(105, 106), (105, 105)]
