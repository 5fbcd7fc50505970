"""The PyAV backend."""

from typing import Any

import av

from paimon_video.decode.backend import PacketError
from paimon_video.media.bitstream import Data
from paimon_video.media.codec import CodecSetup, Extras, check_memory, make_packet, open_decoder

_LEAST_PIXELS_WATCHED = 128 * 128  # Smaller pictures weigh less than the decoder itself.
_MOST_BUFFERS = 1024


class PyAvDecoder:
    def __init__(self, setup: CodecSetup, device: str) -> None:
        self._context = open_decoder(setup)
        # A decoder keeps every buffer that it ever needed, and streams need from 2 to over 20.
        is_large = setup.width * setup.height >= _LEAST_PIXELS_WATCHED
        self._buffers: set[int] | None = set() if is_large else None

    def decode(self, data: Data, number: int, extras: Extras | None) -> list[av.VideoFrame]:
        return self._send(make_packet(data, number, extras))

    def drain(self) -> list[av.VideoFrame]:
        return self._send(None)

    def reset(self) -> None:
        self._context.flush_buffers()

    def is_damaged(self, frame: av.VideoFrame) -> bool:
        return frame.is_corrupt

    def picture_buffers(self) -> int | None:
        return None if self._buffers is None else len(self._buffers)

    def _send(self, packet: Any) -> list[av.VideoFrame]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            check_memory(error)
            raise PacketError(error.strerror) from error
        if self._buffers is not None and len(self._buffers) < _MOST_BUFFERS:
            self._buffers.update(frame.planes[0].buffer_ptr for frame in frames)
        return frames
