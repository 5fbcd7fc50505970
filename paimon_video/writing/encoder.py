"""Encode pictures to a file, and measure what that loses."""

import itertools
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from paimon_video import checks
from paimon_video.decode.planes import plane_array
from paimon_video.errors import ArgumentError, DataError
from paimon_video.media.codec import CodecSetup, make_packet, open_decoder
from paimon_video.media.compat import ToRgb, to_limited_yuv

_X265 = "log-level=error:open-gop=0:bframes=0:scenecut=0:pools=none:frame-threads=1"
_ENCODERS = {
    "h264": ("libx264", {"bf": "0", "tune": "fastdecode", "sc_threshold": "0"}),
    "hevc": ("libx265", {"x265-params": _X265}),
    "av1": ("libsvtav1", {"preset": "10"}),
    # No intra prediction, deblocking or arithmetic coding, so it decodes fastest.
    "mpeg4": ("mpeg4", {"bf": "0", "sc_threshold": "1000000000"}),
}
_BT601, _LIMITED = 6, 1
_X265_BLOCK = 64  # In a picture no wider than one block, x265 predicts wrong pixels.


class Loss(NamedTuple):
    squared_error: float = 0
    samples: int = 0

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.squared_error + other.squared_error, self.samples + other.samples)

    @property
    def psnr(self) -> float:
        error = self.squared_error
        return 10 * math.log10(255**2 * self.samples / error) if error else math.inf


@dataclass(frozen=True)
class Encoding:
    codec: str
    gop: int
    crf: int

    def __post_init__(self) -> None:
        checks.one_of(self.codec, "codec", tuple(_ENCODERS))
        checks.integer(self.gop, "gop")
        if checks.integer(self.crf, "crf", 0) > (63 if self.codec == "av1" else 51):
            raise ArgumentError(f"crf={self.crf} is more than {self.codec} allows.")

    def format_of(self, shape: tuple[int, ...]) -> tuple[str, str]:
        """Return the codec and the pixel format for `[C, H, W]` pictures."""
        if shape[0] == 1:
            return "hevc", "gray12le"
        if shape[1] % 2 == shape[2] % 2 == 0:
            return self.codec, "yuv420p"
        if self.codec in ("av1", "mpeg4"):
            raise ArgumentError(
                f"{self.codec.upper()} needs an even height and width, not {list(shape[1:])}."
            )
        return self.codec, "yuv444p"

    def _quality(self) -> dict[str, str]:
        if self.codec != "mpeg4":
            return {"crf": str(self.crf)}
        # It has no crf. A quantizer of 4 is about as good as x264's 23, where 6 more doubles it.
        quantizer = str(min(max(round(4 * 2 ** ((self.crf - 23) / 6)), 1), 31))
        return {"qmin": quantizer, "qmax": quantizer}

    def encode(
        self,
        pictures: Iterator[NDArray[Any]],
        fps: float,
        path: Path,
        *,
        threads: int = 1,
        measure: bool = True,
    ) -> Loss:
        """Take `[C, H, W]` RGB pictures, or 12-bit depth codes, which are kept without loss."""
        first = next(pictures)
        codec, layout = self.format_of(first.shape)
        name, options = _ENCODERS[codec]
        is_depth = len(first) == 1
        quality = {"x265-params": f"{_X265}:lossless=1"} if is_depth else self._quality()
        gop = 1 if codec == "hevc" and first.shape[2] <= _X265_BLOCK else self.gop
        rate = Fraction(fps).limit_denominator(1001)
        try:
            with av.open(path, "w", "mp4") as container:
                stream: Any = container.add_stream(name, rate, options | quality | {"g": str(gop)})
                stream.height, stream.width = first.shape[1:]
                stream.pix_fmt, stream.codec_context.thread_count = layout, threads
                stream.codec_context.thread_type = "FRAME"
                if not is_depth:
                    stream.codec_context.colorspace = _BT601
                    stream.codec_context.color_range = _LIMITED
                meter = _Meter(codec, stream) if measure or is_depth else None
                reformatter = VideoReformatter()
                for number, picture in enumerate(itertools.chain([first], pictures, [None])):
                    frame = None
                    if picture is not None:
                        frame = _frame(picture, layout, reformatter)
                        frame.pts, frame.time_base = number, 1 / rate
                    packets = stream.encode(frame)
                    if meter:
                        meter.compare(picture, packets)
                    container.mux(packets)
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise DataError(
                f"{name} cannot encode frames of {list(first.shape)}: {error}"
            ) from error
        loss = meter.loss if meter else Loss()
        if is_depth and loss.squared_error:
            raise DataError(
                f"{name} changed depth values of {list(first.shape)}. Try another size."
            )
        return loss


def _frame(picture: NDArray[Any], layout: str, reformatter: VideoReformatter) -> av.VideoFrame:
    if len(picture) == 1:
        frame = av.VideoFrame(picture.shape[2], picture.shape[1], layout)
        lines = np.zeros((frame.height, frame.planes[0].line_size // 2), "<u2")
        lines[:, : frame.width] = picture[0]
        frame.planes[0].update(lines.tobytes())
        return frame
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture.transpose(1, 2, 0)), "rgb24")
    return to_limited_yuv(reformatter, frame, layout)


class _Meter:
    """Decodes each packet as it is made, so that only a few originals are held."""

    def __init__(self, codec: str, stream: Any) -> None:
        self._codec, self._stream = codec, stream
        self._decoder: Any = None
        self._to_rgb = ToRgb()
        self._originals: deque[NDArray[Any]] = deque()
        self.loss = Loss()

    def compare(self, picture: NDArray[Any] | None, packets: list[Any]) -> None:
        """Take what went into the encoder and what came out. None is the end."""
        if picture is not None:
            self._originals.append(picture)
        for packet in packets:
            self._decode(bytes(packet))
        if picture is None:
            self._decode(None)

    def _decode(self, data: bytes | None) -> None:
        if self._decoder is None:
            encoder = self._stream.codec_context
            setup = CodecSetup(self._codec, encoder.extradata or b"", encoder.width, encoder.height)
            self._decoder = open_decoder(setup)
        for frame in self._decoder.decode(data and make_packet(data, 0)):
            original = self._originals.popleft()
            if len(original) == 1:
                found = plane_array(frame.planes[0], "<u2")[None]
            else:
                found = self._to_rgb(frame).transpose(2, 0, 1)
            error = np.square(np.subtract(found, original, dtype=np.float32)).sum(dtype=float)
            self.loss = self.loss.plus(Loss(float(error), original.size))
