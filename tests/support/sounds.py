"""Videos with sound that the ffmpeg command makes, and what FFmpeg decodes from them."""

import functools
import shutil
import subprocess

import av
import numpy as np

from tests.support.needs import need
from tests.support.truth import decoded_frames

# A rising tone and another, so that no stretch sounds like its neighbour.
_TONES = "0.4*sin(2*PI*(200+90*t)*t)|0.3*sin(2*PI*(900-70*t)*t)"


def ffmpeg(*arguments):
    need(shutil.which("ffmpeg"), "the ffmpeg command")
    line = ["ffmpeg", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout


def with_sound(path, codec="aac", late=0, rate=48000, seconds=4, more=(), size="64x48"):
    ffmpeg(
        *("-f", "lavfi", "-i", f"testsrc2=s={size}:r=25:d={seconds}", "-itsoffset", late),
        *("-f", "lavfi", "-i", f"aevalsrc={_TONES}:s={rate}:d={seconds - late}"),
        *("-c:v", "libx264", "-g", 25, "-c:a", codec, *more, path),
    )
    return path


@functools.lru_cache(4)
def plain_sound(path, rate, channels):
    """Return `[channels, samples]` from the first picture's time on."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    first, resampler = frames[0].time, av.AudioResampler("fltp", f"{channels}c", rate)
    parts = [part for frame in [*frames, None] for part in resampler.resample(frame)]
    wave = np.concatenate([part.to_ndarray() for part in parts], axis=1)
    delay = round((first - next(decoded_frames(path)).time) * rate)
    return np.pad(wave, [(0, 0), (max(delay, 0), 10 * rate)])[:, max(-delay, 0) :]


def assert_sound(actual, path, start, rate=16000):
    """It is the plain decode within a millisecond, but for what a fraction of a sample does."""
    actual, reach = actual.numpy(), rate // 1000
    truth = np.pad(plain_sound(path, rate, len(actual)), [(0, 0), (reach, 0)])[
        :, round(start * rate) :
    ]
    shifted = (truth[:, shift : shift + actual.shape[1]] for shift in range(2 * reach + 1))
    error = min(np.square(actual - each).mean() for each in shifted)
    assert error < 0.05 * np.square(truth[:, : actual.shape[1]]).mean() + 1e-6, (path.name, start)
