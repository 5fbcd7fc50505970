"""LeRobot reads a dataset's metadata from local files, so write a table's there."""

import difflib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash
from lerobot.utils import constants
from pypaimon.common.options import config
from pypaimon.common.options.config_option import ConfigOption

from paimon_video.decode.cache.store import FrameCache
from paimon_video.errors import ArgumentError, DataError, NotFoundError
from paimon_video.lerobot.companions import read_meta
from paimon_video.lerobot.metadata import Companions
from paimon_video.storage.errors import storage_errors
from paimon_video.table.location import is_table_path, open_table
from paimon_video.table.query import Query
from paimon_video.table.snapshot import snapshot_of
from paimon_video.table.tags import tagged

FORMAT = "paimon"

_PIN = "meta/paimon.json"
_CACHE, _CACHE_BYTES = "frame_cache", "frame_cache_bytes"
_OURS = _CACHE, _CACHE_BYTES
# Options with these before a dot go to a storage or a catalog as they are.
_FAMILIES = {"s3", "s3a", "oss", "header", "jdbc", "hadoop", "dfs", "local-cache", "paimon-video"}

StorageOptions = Mapping[str, str] | None


def _catalog_options(given: StorageOptions) -> dict[str, str]:
    """pypaimon passes over an option that it does not know, and a typo would go unnoticed."""
    options = {key: value for key, value in (given or {}).items() if key not in _OURS}
    groups = [group for group in vars(config).values() if isinstance(group, type)]
    declared = (each for group in groups for each in vars(group).values())
    known = {each.key() for each in declared if isinstance(each, ConfigOption)}
    families = {key.partition(".")[0] for key in known if "." in key} | _FAMILIES
    for key in options:
        if key not in known and key.rpartition(".")[0].partition(".")[0] not in families:
            close = difflib.get_close_matches(key, [*_OURS, *known], n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ArgumentError(
                f"storage_options has {key!r}, which is neither an option of a Paimon catalog nor "
                f"one of {', '.join(_OURS)}.{hint}"
            )
    return options


def cache_of(given: StorageOptions) -> FrameCache | None:
    folder, size = ((given or {}).get(key) for key in (_CACHE, _CACHE_BYTES))
    if folder is None and size is None:
        return None
    try:
        return FrameCache(Path(folder), int(float(size)))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ArgumentError(
            f"The frame cache needs a folder in {_CACHE} and a number in {_CACHE_BYTES}, "
            f"not {folder!r} and {size!r}."
        ) from None


def localize_root(
    repo_id: str | None,
    root: str | Path,
    revision: str | None = None,
    *,
    storage_options: StorageOptions = None,
    **unused: Any,
) -> Path:
    """Return a folder whose meta/ describes, and names, one snapshot of the table at `root`."""
    location = str(root)
    if location.startswith("hf:") or not is_table_path(location):
        raise NotFoundError("it is not <warehouse>/<database>.db/<table>")  # LeRobot asks on.
    table = open_table(location, options=_catalog_options(storage_options))
    if revision and tagged(table.raw_table, revision) is None:
        tags = table.raw_table.tag_manager().list_tags()
        raise ArgumentError(f"revision={revision!r} is no tag of {table.name}, which has {tags}.")
    query = Query.of(table.scan(tag_name=revision or None))
    if (snapshot := snapshot_of(query.table)) is None:
        raise DataError(f"The table {query.name} is empty. Run its import again.")
    meta = read_meta(Companions.needed_for("LeRobot", query, snapshot))
    pin = {"tag_name": revision} if revision else {"snapshot_id": snapshot.id}
    home = constants.HF_LEROBOT_HOME / "paimon-video-v1"
    with storage_errors(f"Cannot write to {home}"):
        home.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=home))
        try:
            meta._replace(info=meta.info | {"storage_format": FORMAT}).write(scratch)
            (scratch / _PIN).write_text(json.dumps({"location": location, "at": pin}))
            return _named_by_content(scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _named_by_content(scratch: Path) -> Path:
    """So a folder never changes, however many ranks write it and whatever the table does."""
    digest = xxhash.xxh3_128()
    for path in sorted(scratch.rglob("*.*")):
        digest.update(path.read_bytes())
    folder = scratch.with_name(digest.hexdigest())
    try:
        scratch.rename(folder)
    except OSError:
        if not (folder / _PIN).exists():
            raise
    return folder


def pinned_query(folder: Path, storage_options: StorageOptions) -> Any:
    pin = json.loads((folder / _PIN).read_text())
    return open_table(pin["location"], options=_catalog_options(storage_options)).scan(**pin["at"])
