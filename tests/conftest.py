import functools
import importlib
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import need

os.environ.setdefault("SVT_LOG", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@functools.cache
def _has_torchcodec():
    try:
        importlib.import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError):
        return False
    return True


@pytest.fixture(params=["pyav", "torchcodec"])
def backend(request):
    if request.param == "torchcodec":
        need(_has_torchcodec(), "torchcodec and FFmpeg's shared libraries")
    return request.param
