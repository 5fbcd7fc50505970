"""pip cannot resolve pypaimon beside LeRobot, so say what went wrong and what works."""

import re
from importlib import metadata

from paimon_video.errors import InstallError

COMMAND = 'uv pip install --override <(echo "pyarrow>=21") -e . "lerobot[training]>=0.7,<0.8"'

_LEAST = {"lerobot": (0, 7), "datasets": (4, 0), "pyarrow": (21, 0)}


def check_install() -> None:
    for package, least in _LEAST.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            version = None
        if version is None or tuple(map(int, re.findall(r"\d+", version)[:2])) < least:
            raise InstallError(
                f"The LeRobot plug-in needs {package} {least[0]}.{least[1]} or later, but "
                f"{version or 'none'} is installed. pypaimon pins an older pyarrow than LeRobot "
                "needs, though it works with the newer one. With Python 3.12 or later, run this "
                f"in a clone of paimon_video:\n  {COMMAND}"
            )
