"""Create a small file whole, and only if nobody else has."""

import contextlib
import os
import uuid
from pathlib import Path
from typing import Any

from pyarrow import fs

from paimon_video.storage.paths import is_local, normalized

_TAKEN = "PreconditionFailed", "ConditionalRequestConflict"
_UNCONDITIONAL = "NotImplemented", "NotSupported"


def create_file(file_io: Any, path: str, content: str) -> bool:
    """Return False if `path` has other content already.

    Two racing writers can both succeed only where storage has no conditional write or hard link.
    """
    if is_local(path):
        return _link(Path(normalized(path)), content)
    if file_io.exists(path):
        return False
    client = vars(file_io).get("filesystem")
    if path.startswith("s3") and isinstance(client, fs.S3FileSystem):
        is_created = _put(client, file_io.to_filesystem_path(path), content)
        if is_created is not None:
            # A request that was sent again can lose to its own first try.
            return is_created or file_io.read_file_utf8(path) == content
    file_io.overwrite_file_utf8(path, content)
    return True


def _link(path: Path, content: str) -> bool:
    path.parent.mkdir(exist_ok=True)
    # Not beside it: pypaimon takes every file in the folder of tags for a tag.
    unfinished = path.parent.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        unfinished.write_text(content, "utf-8")
        with contextlib.suppress(OSError):
            os.link(unfinished, path)
            return True
        if path.exists():
            return False
        unfinished.rename(path)
        return True
    finally:
        unfinished.unlink(missing_ok=True)


def _put(filesystem: fs.S3FileSystem, path: str, content: str) -> bool | None:
    """Return None if the store has no conditional writes. Arrow's client cannot ask for one."""
    from botocore import config, exceptions, session

    settings = filesystem.__reduce__()[1][0]
    endpoint = settings["endpoint_override"] or None
    if endpoint and "://" not in endpoint:
        endpoint = f"{settings['scheme']}://{endpoint}"
    style = "virtual" if settings.get("force_virtual_addressing") else "path"
    client = session.get_session().create_client(
        "s3",
        region_name=filesystem.region or None,
        endpoint_url=endpoint,
        aws_access_key_id=settings["access_key"] or None,
        aws_secret_access_key=settings["secret_key"] or None,
        aws_session_token=settings["session_token"] or None,
        config=config.Config(
            s3={"addressing_style": style if endpoint else "auto"},
            retries={"mode": "standard", "max_attempts": 10},
            request_checksum_calculation="when_required",  # Not every store takes the newer ones.
        ),
    )
    bucket, _, key = path.partition("/")
    try:
        with contextlib.closing(client):
            client.put_object(Bucket=bucket, Key=key, Body=content.encode(), IfNoneMatch="*")
    except exceptions.ClientError as error:
        code = error.response["Error"]["Code"]
        if code in _TAKEN:
            return False
        if code in _UNCONDITIONAL:
            return None
        raise
    return True
