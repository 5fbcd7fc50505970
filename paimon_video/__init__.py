"""Train on video stored in Apache Paimon tables."""

import importlib
from typing import TYPE_CHECKING, Any

from paimon_video.errors import PaimonVideoError

if TYPE_CHECKING:
    from paimon_video.cache.store import FrameCache as FrameCache
    from paimon_video.dataset import ContiguousWindowDataset as ContiguousWindowDataset
    from paimon_video.frame_reader import FrameReader as FrameReader
    from paimon_video.ingest.file_list import import_file_list as import_file_list
    from paimon_video.ingest.records import import_records as import_records
    from paimon_video.ingest.videos import Episode as Episode
    from paimon_video.ingest.videos import import_videos as import_videos
    from paimon_video.lerobot_io.exporter import export_lerobot as export_lerobot
    from paimon_video.lerobot_io.importer import import_lerobot as import_lerobot
    from paimon_video.loader.sampler import WindowSampler as WindowSampler
    from paimon_video.loader.window_loader import WindowLoader as WindowLoader
    from paimon_video.options import Augment as Augment
    from paimon_video.options import Decode as Decode
    from paimon_video.stats import compute_stats as compute_stats
    from paimon_video.table.location import open_table as open_table
    from paimon_video.table.tags import pin as pin
    from paimon_video.transcoding.table import transcode as transcode

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Augment": "options",
    "ContiguousWindowDataset": "dataset",
    "Decode": "options",
    "Episode": "ingest.videos",
    "FrameCache": "cache.store",
    "FrameReader": "frame_reader",
    "WindowLoader": "loader.window_loader",
    "WindowSampler": "loader.sampler",
    "compute_stats": "stats",
    "export_lerobot": "lerobot_io.exporter",
    "import_file_list": "ingest.file_list",
    "import_lerobot": "lerobot_io.importer",
    "import_records": "ingest.records",
    "import_videos": "ingest.videos",
    "open_table": "table.location",
    "pin": "table.tags",
    "transcode": "transcoding.table",
}

__all__ = ["PaimonVideoError"]
__all__.extend(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
