import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def example(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
