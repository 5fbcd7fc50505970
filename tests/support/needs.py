import functools
import importlib
import os

import av
import pytest

HAS_OLD_PYAV = int(av.__version__.partition(".")[0]) < 17  # As LeRobot pins it.


def need(available, what):
    """Skip for a user who lacks `what`; in CI, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@functools.cache
def has_torchcodec():
    try:
        return hasattr(importlib.import_module("torchcodec.decoders"), "VideoPacketDecoder")
    except (ImportError, OSError, RuntimeError):
        return False
