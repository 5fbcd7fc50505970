"""YUV 4:2:0 to planar RGB straight into a batch, through the libswscale that PyAV has loaded.

PyAV converts only into a new frame, which then has to be copied. Nothing here is trusted before it
has given PyAV's own pixels; see `yuv.py`.
"""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import av.video.reformatter

_BILINEAR = 2
_ONE = 1 << 16  # Contrast and saturation, in fixed point.
_Pointers: Any = ctypes.c_void_p * 4
_Strides: Any = ctypes.c_int * 4


@functools.cache
def _library() -> Any:
    # A symbol is also looked up in the libraries that this one links.
    library: Any = ctypes.CDLL(av.video.reformatter.__file__)
    number, pointer = ctypes.c_int, ctypes.c_void_p
    library.sws_getContext.argtypes = [number] * 7 + [pointer] * 3
    library.sws_getContext.restype = library.sws_getCoefficients.restype = pointer
    library.sws_setColorspaceDetails.argtypes = [pointer, pointer, number, pointer] + [number] * 4
    library.sws_freeContext.argtypes = [pointer]
    return library


class Scaler:
    """Converts pictures of one size, for one thread.

    Raises:
        OSError: this build of PyAV does not let libswscale be reached.
    """

    def __init__(self, height: int, width: int, colorspace: int, is_full_range: bool) -> None:
        try:
            library = _library()
            source, planar = library.av_get_pix_fmt(b"yuv420p"), library.av_get_pix_fmt(b"gbrp")
        except AttributeError as error:
            raise OSError(str(error)) from error
        size = width, height
        context = library.sws_getContext(*size, source, *size, planar, _BILINEAR, None, None, None)
        if not context:
            raise OSError("libswscale cannot set up the conversion")
        weakref.finalize(self, library.sws_freeContext, context).atexit = False
        matrix = library.sws_getCoefficients(colorspace)
        library.sws_setColorspaceDetails(context, matrix, is_full_range, matrix, 1, 0, _ONE, _ONE)
        self._context, self._scale = ctypes.c_void_p(context), library.sws_scale
        self._height, self._plane_bytes = height, height * width
        self._sources, self._source_strides = _Pointers(), _Strides()
        self._planes, self._strides = _Pointers(), _Strides(width, width, width)

    def convert(self, addresses: Sequence[int], strides: Sequence[int], out: int) -> None:
        """Convert the Y, U and V planes at `addresses` into `[3, H, W]` bytes at `out`."""
        self._sources[:3], self._source_strides[:3] = addresses, strides
        self._planes[:3] = out + self._plane_bytes, out + 2 * self._plane_bytes, out  # G, B, R.
        self._scale(
            self._context,
            self._sources,
            self._source_strides,
            0,
            self._height,
            self._planes,
            self._strides,
        )
