"""Write `video-frame-field` columns from Spark."""

from typing import Any

from pypaimon.table.row.blob import VideoFrameDescriptor

from paimon_video.errors import DecodeError, InstallError
from paimon_video.media.source import ByteSource
from paimon_video.storage.paths import is_local, normalized
from paimon_video.storage.remote import storage_at
from paimon_video.table.location import Options
from paimon_video.writing.files import whole_table

__all__ = ["frame_descriptors"]


def frame_descriptors(path: Any, *, options: Options = None) -> Any:
    """Return a Spark column with an array of cells, one for each frame of the video at `path`.

    `posexplode` makes frame rows of it. The executors need this package.

    Args:
        path: a column of paths or URIs, or its name.
        options: credentials for the URIs.
    """
    try:
        from pyspark.sql.functions import udf
    except ImportError as error:
        raise InstallError('This needs pyspark. In a clone, run: pip install ".[spark]"') from error
    settings = dict(options or {})
    return udf(lambda value: value and _cells(value, settings), "array<binary>")(path)


def _cells(path: str, options: dict[str, str]) -> list[bytes]:
    uri = normalized(path)
    uri = f"file:{uri}" if is_local(uri) else uri  # Or Hadoop would look in its default store.
    storage = storage_at(uri, options)
    size = storage.get_file_size(uri)
    source = ByteSource(size, lambda offset, length: storage.read_file_range(uri, offset, length))
    try:
        frames = len(whole_table(source))
    except DecodeError as error:
        raise DecodeError(f"Cannot import {path}: {error}.") from error
    return [VideoFrameDescriptor(uri, 0, size, n, -1, 0).serialize() for n in range(frames)]
