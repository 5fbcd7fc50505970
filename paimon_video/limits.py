"""The largest input that is read. Each is far above real data, and keeps bad data from using up
the machine.
"""

from paimon_video.errors import LimitError

PIXELS = 2**27  # Of one picture. 16K video has fewer.
PACKETS = 10_000_000  # Of one video: 92 hours at 30 fps.
HEADER_BYTES = 256 << 20
BOXES = 1_000_000  # In an MP4 file, or in one of its boxes.
SOUND = 1 << 28  # Values in the sound of one sample: over four hours of mono at 16 kHz.
WINDOW = 100_000  # Rows of one column of one sample.


def check(found: int, most: int, what: str) -> None:
    if found > most:
        raise LimitError(f"it is past the limit of {most:,} {what}")
