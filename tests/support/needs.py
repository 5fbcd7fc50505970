import os

import pytest


def need(available, what):
    """Skip for a user who lacks `what`; in CI, fail."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
