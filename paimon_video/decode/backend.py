"""The interface that both decoding backends have."""

import functools
import importlib
from typing import Any, NamedTuple, Protocol

from paimon_video.errors import BackendError
from paimon_video.media.bitstream import Data
from paimon_video.media.codec import CodecSetup, Extras
from paimon_video.options import Decode


class PacketError(Exception):
    """The decoder refused a packet."""


class Decoder(Protocol):
    """Turns packets into raw frames. A raw frame's `pts` is the number fed with its packet."""

    def __init__(self, setup: CodecSetup, device: str) -> None: ...

    def decode(self, data: Data, number: int, extras: Extras | None) -> list[Any]: ...

    def drain(self) -> list[Any]: ...

    def reset(self) -> None: ...

    def is_damaged(self, frame: Any) -> bool: ...

    def picture_buffers(self) -> int | None:
        """Return how many pictures it has allocated, if it can tell."""


class Backend(NamedTuple):
    decoder: type[Decoder]
    device: str = "cpu"

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"


@functools.cache
def backend_of(options: Decode) -> Backend:
    if options.backend != "torchcodec" and not options.on_gpu:
        from paimon_video.decode.pyav import PyAvDecoder

        return Backend(PyAvDecoder)
    try:
        if not hasattr(importlib.import_module("torchcodec.decoders"), "VideoPacketDecoder"):
            raise ImportError("it is older than 1.0")
        from paimon_video.decode.torchcodec import TorchcodecDecoder
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise BackendError(
            f"backend='torchcodec' cannot be loaded: {reason}. It needs "
            "this package's torchcodec extra, FFmpeg's shared libraries and, on Linux, the CUDA "
            "build of torch. backend='pyav' needs none of these."
        ) from error
    return Backend(TorchcodecDecoder, options.device)
