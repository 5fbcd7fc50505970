import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.needs import has_torchcodec, need

os.environ.setdefault("SVT_LOG", "1")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def index_cache_of_the_run(tmp_path_factory):
    os.environ["PAIMON_VIDEO_INDEX_CACHE"] = str(tmp_path_factory.mktemp("index"))


@pytest.fixture(params=["pyav", "torchcodec"])
def backend(request):
    if request.param == "torchcodec":
        need(has_torchcodec(), "torchcodec and FFmpeg's shared libraries")
    return request.param
