import functools
import importlib
import os

import pytest


def need(available, what):
    """Skip for a user who lacks `what`; in CI, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@functools.cache
def has_torchcodec():
    try:
        importlib.import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError):
        return False
    return True
