import importlib
import sys
from importlib import metadata

import pytest


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"lerobot": "0.4.1"}, "lerobot 0.7 or later, but 0.4.1"),
        ({"pyarrow": "19.0.1"}, "pyarrow 21"),
    ],
)
def test_a_broken_mix_gets_the_command_that_works(monkeypatch, versions, message):
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name, "99.0"))
    monkeypatch.delitem(sys.modules, "paimon_video.integrations.lerobot", raising=False)
    with pytest.raises(ImportError, match=rf"(?s){message}.*uv pip install --override"):
        importlib.import_module("paimon_video.integrations.lerobot")
