"""Our errors. Each is also the built-in that a caller would expect."""


class PaimonVideoError(Exception):
    """Base of every error that this library raises."""


class ArgumentError(PaimonVideoError, ValueError):
    """An argument has a value that cannot work."""


class ArgumentTypeError(PaimonVideoError, TypeError):
    """An argument has the wrong type."""


class OutOfRangeError(PaimonVideoError, IndexError):
    """A sample, episode or frame that does not exist was asked for."""


class DataError(PaimonVideoError, ValueError):
    """The rows do not have the shape that the request needs."""


class DecodeError(DataError):
    """A video or one of its frames cannot be decoded. `on_error="mask"` covers these."""


class StorageError(PaimonVideoError, OSError):
    """A file or table cannot be read or written."""


class NotFoundError(StorageError, FileNotFoundError):
    """A file or table does not exist."""


class BackendError(PaimonVideoError, RuntimeError):
    """The decoding backend or device that was asked for is not usable here."""
