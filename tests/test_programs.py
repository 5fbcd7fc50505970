"""The demo, the examples and the README's code, run as a user runs them."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.support import clips

ROOT = Path(__file__).parents[1]
A, B = clips.clip("h264_bpyramid.mp4"), clips.clip("av1_gop2.mp4")


def command(folder, *arguments):
    line = [sys.executable, "-m", "paimon_video", *map(str, arguments)]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=300)


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("videos", [[], [A, clips.clip("rotation_90.mp4")]], ids=["made", "given"])
def test_demo_learns_and_draws(tmp_path, videos):
    result = command(tmp_path, "demo", *videos)
    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0] / 2 and "samples/s" in result.stdout
    with Image.open(tmp_path / "paimon-video-demo/batch.png") as picture:
        assert len(picture.getcolors(1 << 24)) > 100


def test_demo_names_a_bad_file_without_a_traceback(tmp_path):
    result = command(tmp_path, "demo", "gone.mp4")
    assert result.returncode == 1
    assert "gone.mp4" in result.stderr and "Traceback" not in result.stderr


def test_readme_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(A, "a.mp4")
    shutil.copy(B, "b.mp4")
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["batch"]["video"].shape[1:] == (16, 3, 224, 224)


def test_robot_windows(capsys):
    example("robot_windows.py", A, B)
    assert "'top': [32, 2, 3, 96, 96]" in capsys.readouterr().out
