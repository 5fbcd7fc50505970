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
    """Make a video's frame cells in Spark. It is in `paimon_video.integrations.spark`.

    The executors need this package. It refuses the files that `import_videos` refuses.

    Args:
        path: a column of paths or URIs, or its name.
        options: credentials for the URIs.

    Returns:
        A Spark column with an array of cells, one for each frame. `posexplode` makes rows of it.

    Raises:
        ImportError: pyspark is not installed.

    Example:
        >>> from pyspark.sql.functions import posexplode
        >>> from paimon_video.integrations.spark import frame_descriptors
        >>> files = spark.read.format("binaryFile").load(os.path.abspath("a.mp4"))
        >>> files.select(posexplode(frame_descriptors("path"))).count()
        60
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
