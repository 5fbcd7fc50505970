"""The text of a file that a user has saved."""

import logging
from pathlib import Path

import chardet

from paimon_video.errors import DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.wording import argument

_USUAL = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "gb18030", "cp932"]

logger = logging.getLogger("paimon_video")


def read_text(path: Path, encoding: str | None) -> str:
    with storage_errors(f"Cannot read {path}"):
        data = path.read_bytes()
    # charset-normalizer would do too, but it takes some valid UTF-8 for Shift JIS.
    name = (
        encoding
        or chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_USUAL)["encoding"]
    )
    if name is None:
        raise DataError(
            f"{path} is no text in a usual encoding. Name its own in {argument('encoding')}."
        )
    try:
        text = data.decode(name).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise DataError(
            f"Cannot read {path} as {name}: {error}. Name its own in {argument('encoding')}."
        ) from None
    if encoding is None and not name.lower().startswith("utf") and not text.isascii():
        line = next(line for line in text.split("\n") if not line.isascii())
        logger.warning(
            "%s was read as %s, which gives %r. If that is wrong, pass %s.",
            *(path, name, line.strip()[:80], argument("encoding")),
        )
    return text
