"""The PyAV backend."""

from typing import Any

import av

from paimon_video.decode.backend import PacketError
from paimon_video.media.bitstream import Data
from paimon_video.media.codec import CodecSetup, Extras, make_packet, open_decoder


class PyAvDecoder:
    def __init__(self, setup: CodecSetup, device: str) -> None:
        self._context = open_decoder(setup)

    def decode(self, data: Data, number: int, extras: Extras | None) -> list[av.VideoFrame]:
        return self._send(make_packet(data, number, extras))

    def drain(self) -> list[av.VideoFrame]:
        return self._send(None)

    def reset(self) -> None:
        self._context.flush_buffers()

    def is_damaged(self, frame: av.VideoFrame) -> bool:
        return frame.is_corrupt

    def _send(self, packet: Any) -> list[av.VideoFrame]:
        try:
            return self._context.decode(packet)
        except av.FFmpegError as error:
            raise PacketError(error.strerror) from error
