"""The test clips: made once for each version of their recipes, and kept between runs."""

import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from tests.support import awkward, more_clips
from tests.support.needs import HAS_OLD_PYAV

SHARED = Path(__file__).resolve().parents[3] / "shared"
NEED_SIDE_DATA = "palette.avi", "two_sample_descriptions.mp4"  # PyAV 15 has no access to it.


@functools.cache
def folder():
    recipes = b"".join(Path(module.__file__).read_bytes() for module in (awkward, more_clips))
    version = hashlib.sha256(recipes).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "paimon-video-tests"
    if not (cache / version).exists():
        if HAS_OLD_PYAV:
            raise RuntimeError("The clips need PyAV 18. Run the tests once in that environment.")
        cache.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=cache))
        awkward.main(scratch)
        more_clips.main(scratch)
        try:
            scratch.rename(cache / version)
        except OSError:  # Another process was quicker.
            shutil.rmtree(scratch)
    return cache / version


def clip(name):
    return folder() / name


def made():
    refused = NEED_SIDE_DATA if HAS_OLD_PYAV else ()
    return sorted(path for path in folder().iterdir() if path.name not in refused)


def public():
    return sorted(p for p in (SHARED / "videos/public").glob("*") if p.suffix != ".tsv")
