"""These run in the second environment, which has LeRobot. `.ci/run` fails if they cannot."""

import importlib.util
import os
import tempfile

if importlib.util.find_spec("lerobot") is None and not os.environ.get("PAIMON_VIDEO_LEROBOT"):
    collect_ignore_glob = ["test_*.py"]
else:
    HOME = tempfile.TemporaryDirectory()
    os.environ |= {"HF_HOME": HOME.name, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "disabled"}
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
