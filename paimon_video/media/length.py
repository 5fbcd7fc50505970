"""Tell a file that was cut short from a whole one."""

from paimon_video.media import boxes
from paimon_video.media.source import ByteSource

_MATROSKA = b"\x1a\x45\xdf\xa3"
_TS_CELL, _TS_SYNC = 188, b"\x47"


def declared_size(source: ByteSource) -> int:
    """Return how long the container says it is; the real size where it does not say."""
    head = source.read(0, 512)
    if head.startswith(_MATROSKA):
        header_end = _element_end(head, 0)
        segment_end = None if header_end is None else _element_end(head, header_end)
        return segment_end or source.size
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        return 8 + int.from_bytes(head[4:8], "little")
    if head[::_TS_CELL] == _TS_SYNC * 3:
        return source.size + -source.size % _TS_CELL
    media = (box for box in boxes.top_level(source) if box.kind in (b"mdat", b"moov", b"moof"))
    return max((box.end for box in media), default=source.size)


def _element_end(head: bytes, start: int) -> int | None:
    """Return where the Matroska element with a 4-byte id ends; None if it was streamed."""
    at = start + 4
    if at >= len(head) or not head[at]:
        return None
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1
    size = int.from_bytes(head[at : at + width]) & unknown
    return None if size == unknown else at + width + size
