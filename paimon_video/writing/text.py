"""The text of a file that a user has saved."""

from pathlib import Path

import charset_normalizer

from paimon_video.errors import ArgumentError, DataError
from paimon_video.storage.errors import storage_errors
from paimon_video.wording import argument

_USUAL = ["utf_8", "utf_16", "cp1252", "gb18030", "cp932"]


def read_text(path: Path, encoding: str | None) -> str:
    with storage_errors(f"Cannot read {path}"):
        data = path.read_bytes()
    if encoding is None:
        if (match := charset_normalizer.from_bytes(data, cp_isolation=_USUAL).best()) is None:
            raise DataError(
                f"{path} is no text in a usual encoding. Name its own in {argument('encoding')}."
            )
        return str(match)
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except (LookupError, UnicodeError) as error:
        raise ArgumentError(f"Cannot read {path} as {encoding}: {error}.") from None
