"""Bring a dataset to local disk, from a folder, a URI or the Hugging Face Hub."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pyarrow import fs
from pypaimon.common.file_io import FileIO
from pypaimon.common.options import Options as CatalogOptions

from paimon_video.errors import ArgumentError, ArgumentTypeError, NotFoundError, StorageError
from paimon_video.storage.errors import storage_errors
from paimon_video.storage.paths import absolute, is_uri
from paimon_video.table.location import Location, Options

_REPO = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)/?")


@contextlib.contextmanager
def local_copy(root: Location, revision: str | None, options: Options) -> Iterator[Path]:
    if not isinstance(root, str | os.PathLike):
        raise ArgumentTypeError(f"A dataset is a folder, a URI or a Hub repo id, not {root!r}.")
    place = absolute(os.fspath(root))
    if repo_id := _repo_id(root):
        yield _from_hub(repo_id, revision)
    elif revision is not None:
        raise ArgumentError(f"revision= goes with a Hub repo id, which {root} is not.")
    elif is_uri(place):
        with tempfile.TemporaryDirectory(prefix="paimon-video-") as scratch:
            _download(place, scratch, options)
            yield Path(scratch)
    else:
        yield Path(place)


def _repo_id(root: Location) -> str | None:
    match = _REPO.fullmatch(root) if isinstance(root, str) and not os.path.exists(root) else None
    return match[1] if match else None


def is_remote(root: str) -> bool:
    return is_uri(absolute(root)) or _repo_id(root) is not None


def _from_hub(repo_id: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(repo_id, repo_type="dataset", revision=revision)
        )
    except Exception as error:
        kind = StorageError if getattr(error, "errno", None) else NotFoundError
        reason = str(error).strip().partition("\n")[0]
        raise kind(
            f"There is no folder {repo_id}, and the Hub gave no dataset of that name: {reason}"
        ) from error


def _download(uri: str, folder: str, options: Options) -> None:
    with storage_errors(f"Cannot fetch the dataset {uri}"):
        storage = FileIO.get(uri, CatalogOptions(dict(options or {})))
        base = storage.to_filesystem_path(uri).rstrip("/")
        for entry in storage.filesystem.get_file_info(fs.FileSelector(base, recursive=True)):
            if entry.is_file:
                target = inside(Path(folder), entry.path.removeprefix(base).lstrip("/"))
                target.parent.mkdir(parents=True, exist_ok=True)
                fs.copy_files(entry.path, str(target), source_filesystem=storage.filesystem)


def inside(root: Path, relative: str) -> Path:
    """Paths in a dataset are data, and must not lead out of it."""
    if os.path.isabs(relative) or ".." in Path(relative).parts:
        raise ArgumentError(f"The dataset names the file {relative!r}, which lies outside it.")
    return root / relative
