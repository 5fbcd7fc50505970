"""Estimates of resident memory, fitted to what FFmpeg's decoders were measured to take."""

import functools
import re

from paimon_video.media.codec import CodecSetup
from paimon_video.options import Decode

_CONTEXT_BYTES = 512 << 10
USUAL_BUFFERS = 6
_NVDEC_SURFACES, _NVDEC_BYTES = 32, 16 << 20
# Motion vectors and tables lie beside each picture, and decoders that come and go leave gaps.
_OVERHEAD = 1.55


def decoder_bytes(setup: CodecSetup, buffers: int = USUAL_BUFFERS) -> int:
    """Estimate a decoder from the buffers in which it has handed out pictures."""
    picture = (setup.width + 64) * (setup.height + 32) * _bytes_a_pixel(setup.pixel_format)
    return _CONTEXT_BYTES + int((buffers + 1) * picture * _OVERHEAD)


def usual_decoder_bytes(setup: CodecSetup, on_gpu: bool) -> int:
    """Estimate a decoder that cannot tell its buffers. NVDEC's are not measured, but its limit."""
    return _NVDEC_BYTES + decoder_bytes(setup, _NVDEC_SURFACES) if on_gpu else decoder_bytes(setup)


def picture_bytes(setup: CodecSetup, options: Decode) -> int:
    """Estimate one converted picture."""
    height, width = options.output_size(max(setup.height, 1), max(setup.width, 1))
    layout = setup.pixel_format or ""
    if options.mode == "raw":
        return height * width * (1 if layout.startswith("gray") else 3) * _bytes_a_sample(layout)
    return height * width * (1 if options.mode == "gray" else 3)


@functools.cache
def _bytes_a_pixel(layout: str | None) -> float:
    layout = layout or "yuv420p"
    samples = {"420": 1.5, "nv12": 1.5, "422": 2, "gray": 1}
    return next((n for name, n in samples.items() if name in layout), 3) * _bytes_a_sample(layout)


def _bytes_a_sample(layout: str) -> int:
    return 2 if re.search("[lb]e$", layout) else 1  # Only wider samples have a byte order.
