"""The decoded columns of one pinned snapshot, and each process's means to decode them."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from paimon_video import checks
from paimon_video.cache.session import CacheSession
from paimon_video.cache.store import FrameCache
from paimon_video.decode import cuda
from paimon_video.decode.backend import backend_of
from paimon_video.decode.engine import Engine, Next, Outcome
from paimon_video.decode.videos import Videos
from paimon_video.errors import ArgumentError, ArgumentTypeError, DecodeError, PaimonVideoError
from paimon_video.media.fetch import read_packets
from paimon_video.options import Decode
from paimon_video.process import ProcessLocal, in_threads
from paimon_video.reader.depth import millimetres
from paimon_video.reader.sink import PictureType, type_of
from paimon_video.table.cells import NULL, Encoded, Int64s
from paimon_video.table.episodes import Gaps
from paimon_video.table.frames import FrameIndex
from paimon_video.table.paths import is_local
from paimon_video.table.selection import Selection

DECODER_MEMORY = 256 << 20
MAX_OPEN_FILES = 32

_USUAL_FPS = 30  # For images, and videos of one frame.

logger = logging.getLogger("paimon_video")


def _usable(options: Decode, cache: FrameCache | None) -> Decode:
    """Fail now rather than in a worker."""
    if options.on_gpu:
        if cache is not None:
            raise ArgumentError("A FrameCache holds frames decoded on the CPU; drop device='cuda'.")
        options = replace(options, device=cuda.resolve(options.device))
    backend_of(options)
    return options


def _new_videos(index: FrameIndex, cache: ProcessLocal[CacheSession] | None) -> Videos:
    return Videos(index.files.get(), cache.get().table) if cache else Videos(index.files.get())


def _new_engine(videos: ProcessLocal[Videos], decoder_memory: int) -> Engine:
    return Engine(videos.get(), decoder_memory)


class DecodedColumns:
    def __init__(
        self,
        selection: Selection,
        gaps: Gaps,
        on_error: str = "raise",
        cache: FrameCache | None = None,
        decoder_memory: int = DECODER_MEMORY,
        max_open_files: int = MAX_OPEN_FILES,
    ) -> None:
        if not isinstance(cache, FrameCache | None):
            raise ArgumentTypeError(f"cache must be a FrameCache, not {cache!r}.")
        self.masking = checks.one_of(on_error, "on_error", ("raise", "mask")) == "mask"
        self.options = {name: _usable(given, cache) for name, given in selection.decodes.items()}
        decoder_memory = checks.byte_count(decoder_memory, "decoder_memory", 0)
        max_open_files = checks.integer(max_open_files, "max_open_files")
        self.index = index = FrameIndex(selection, gaps, max_open_files)
        self._masked_records = PaimonVideoError if gaps == "anything" else DecodeError
        self._cache = None
        if cache is not None:
            session = partial(CacheSession, cache, index, self.options, time.time_ns())
            self._cache = ProcessLocal(session)
        self.videos = ProcessLocal(partial(_new_videos, index, self._cache))
        self.engine = ProcessLocal(partial(_new_engine, self.videos, decoder_memory))
        index.load(self._count_frames)
        for name in index.images:
            if self.options[name].on_gpu:
                raise ArgumentError(
                    f"The column {name!r} of {index.name} holds images, which are decoded on the "
                    "CPU. Use WindowLoader(device=...)."
                )
        self._logged: dict[tuple[str, int], str] = {}
        self._usual_types: dict[str, PictureType] = {}

    def _count_frames(self, videos: Sequence[Encoded]) -> list[int | str | PaimonVideoError]:
        opened = self.videos.get()

        def count(where: Encoded) -> int | str | PaimonVideoError:
            try:
                return len(opened.open(where).table)
            except PaimonVideoError as error:
                return (
                    str(error)
                    if self.masking and isinstance(error, self._masked_records)
                    else error
                )

        is_remote = not all(is_local(video.uri) for video in videos)
        return in_threads(count, videos, 32 if is_remote else None)

    def pictures(
        self, engine: Engine, column: str, video: int, frames: Sequence[int], after: Next
    ) -> Iterator[tuple[int, Outcome]]:
        """Yield each of the sorted `frames` once, from the cache if it has them."""
        if self._cache is not None:
            found = self._cache.get().pictures(engine, column, video, frames, after)
        else:
            where = self.index.cells[column].videos[video]
            found = engine.pictures(where, frames, self.options[column], after)
        if (depth := self.index.selection.depths.get(column)) is None:
            return found
        is_image = column in self.index.images
        return ((frame, millimetres(picture, depth, is_image)) for frame, picture in found)

    def encoded_images(self, column: str, positions: Int64s) -> Iterator[bytes]:
        runs, numbers = self.index.locate(column, positions)
        for run, number, position in np.c_[runs, numbers, positions].tolist():
            if run == NULL:
                raise DecodeError(f"The image at {self.index.describe(column, position)} is NULL.")
            images = self.videos.get().open(self.index.cells[column].videos[run])
            yield from map(
                bytes, read_packets(images.source, images.table.packets, number, number + 1)
            )

    def frame_rate(self, column: str, positions: Int64s) -> float:
        """Return the rate of the first video that these rows show."""
        videos, _ = self.index.locate(column, positions)
        for video in () if column in self.index.images else videos[videos != NULL][:1]:
            with contextlib.suppress(DecodeError):
                table = self.videos.get().open(self.index.cells[column].videos[video]).table
                return table.frame_rate or _USUAL_FPS
        return _USUAL_FPS

    def log_once(self, column: str, video: int, problem: str) -> None:
        if self._logged.setdefault((column, video), problem) is problem:
            logger.warning("%s. It and other bad frames of that video are masked.", problem)

    def picture_type(self, column: str, video: int) -> PictureType:
        """Return the shape for a window with no picture: that of its video, else of any."""
        shape, dtype = self._decoded_type(column, video)
        is_depth = column in self.index.selection.depths
        return ((1, *shape[1:]), np.dtype(np.float32)) if is_depth else (shape, dtype)

    def _decoded_type(self, column: str, video: int) -> PictureType:
        options, videos = self.options[column], self.index.cells[column].videos
        if isinstance(options.size, tuple) and options.mode != "raw":
            return (3 if options.mode == "rgb" else 1, *options.size), np.dtype(np.uint8)
        if video >= 0 and (own := self._try_type(videos[video], options)):
            return own
        if column not in self._usual_types:
            found = next(filter(None, (self._try_type(where, options) for where in videos)), None)
            if found is None:
                raise DecodeError(
                    f"No frame of the column {column!r} of {self.index.name} can be decoded, "
                    "so their size is unknown. Pass decode=Decode(size=(height, width))."
                )
            self._usual_types[column] = found
        return self._usual_types[column]

    def _try_type(self, where: Encoded, options: Decode) -> PictureType | None:
        engine = self.engine.get()
        try:
            _, start_frames = engine.videos.open(where).table.starts
        except DecodeError:
            return None
        for _, picture in engine.pictures(where, start_frames[:8].tolist(), options, Next()):
            if not isinstance(picture, DecodeError):
                return type_of(picture)
        return None
