"""Run the examples, the docs' code and the docstrings' code, as a user would."""

import doctest
import inspect
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import paimon_video as pv
from tests.support import clips, robots

ROOT = Path(__file__).parents[2]


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def prepared():
    """Put the files that the docs assume into the working folder, and return their names."""
    shutil.copy(clips.clip("h264_bpyramid.mp4"), "a.mp4")
    shutil.copy(clips.clip("av1_gop2.mp4"), "b.mp4")
    shutil.copytree(robots.V30, "my_dataset")
    Path("scores.csv").write_text("episode_index,score\n0,0.9\n1,0.2\n2,0.7\n")
    table = pv.import_videos(["a.mp4", "b.mp4"], "lake/default.db/clips", progress=False)
    return {"pv": pv, "np": np, "os": os, "Path": Path, "table": table}


def blocks(page, language):
    return re.findall(rf"```({language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_page(page, names, cli=None):
    """Run a page's Python and its `$ paimon-video` commands in their order."""
    found = blocks(page, "python|console")
    assert found, page
    for language, code in found:
        if language == "python":
            exec(compile(code, page, "exec"), names)
        for line in re.findall(r"^\$ paimon-video (.*)", code, re.MULTILINE):
            assert cli(*shlex.split(line)).out
    return names


def run_docstring(value, names):
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(value), names, value.__name__, "", 0)
    report = []
    failed, tried = doctest.DocTestRunner().run(test, out=report.append)
    assert tried and not failed, "".join(report)
