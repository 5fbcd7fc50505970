import json
import logging
import sys
from types import SimpleNamespace

import pytest

from paimon_video import wording
from paimon_video.cli import app


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, in `tmp_path`, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    logger = logging.getLogger("paimon_video")
    for name in ("handlers", "propagate"):
        monkeypatch.setattr(logger, name, getattr(logger, name))

    monkeypatch.setattr(logging.getLogger("pypaimon"), "level", logging.NOTSET)
    monkeypatch.setattr(wording, "for_terminal", False)
    monkeypatch.setenv("TQDM_DELAY", "0")

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["paimon-video", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        out, err = capsys.readouterr()
        assert (ended.value.code or 0) == status, err
        err = "\n".join(line.rpartition("\r")[2] for line in err.split("\n"))  # Without the bars.
        return SimpleNamespace(out=out, err=err, json="--json" in arguments and json.loads(out))

    return run
