"""Errors of storage, in words that say what was being done."""

from collections.abc import Iterator
from contextlib import contextmanager

from paimon_video.errors import NotFoundError, PaimonVideoError, StorageError

EXPIRED = (
    "If its snapshot has expired, pin a tag and read that: pv.pin(source, 'name'). "
    "If not, `paimon-video verify` names the episodes that are lost."
)


@contextmanager
def storage_errors(doing: str, if_missing: str = "") -> Iterator[None]:
    """Turn whatever pypaimon raises into an error of ours that says what was being done."""
    try:
        yield
    except (PaimonVideoError, MemoryError):
        raise
    except FileNotFoundError as error:
        raise NotFoundError(f"{doing}: {error}. {if_missing}".strip()) from error
    except Exception as error:
        raise StorageError(f"{doing}: {error}") from error
