"""Encoded images whose values are known. PNG is written by pypng, the others by Pillow."""

import io

import numpy as np
import png
from PIL import Image

from tests.support.awkward import picture


def noise(seed, channels, bits, size=(12, 20)):
    dtype = np.uint16 if bits > 8 else np.uint8
    return np.random.default_rng(seed).integers(0, 2**bits, (channels, *size), dtype)


def as_png(array, bits=8, **options):
    channels, height, width = array.shape
    if "palette" not in options:
        options |= {"greyscale": channels < 3, "alpha": channels in (2, 4)}
    data = io.BytesIO()
    rows = array.transpose(1, 2, 0).reshape(height, -1).tolist()
    png.Writer(width, height, bitdepth=bits, **options).write(data, rows)
    return data.getvalue()


def photo(number, format, **options):
    data = io.BytesIO()
    Image.fromarray(picture(number, 96, 64)).save(data, format, **options)
    return data.getvalue()


def opened(data, mode="RGB"):
    return np.atleast_3d(Image.open(io.BytesIO(data)).convert(mode)).transpose(2, 0, 1)


def movi_record(seed, frames=24, size=(64, 64)):
    """Return a record's values and their encoding. Red equals the mask, to show alignment."""
    video = [noise((seed, n), 3, 8, size) for n in range(frames)]
    values = {
        "video": video,
        "segmentations": [frame[:1] for frame in video],
        "normal": [frame.astype(np.uint16) * 255 + 7 for frame in video],
    }
    return values, {
        name: [as_png(frame, 8 * frame.itemsize) for frame in sequence]
        for name, sequence in values.items()
    }


def contains(sheet, picture):
    """Whether `picture` is somewhere on `sheet`, by its first row and then whole."""
    data, start = sheet.tobytes(), -1
    while (start := data.find(picture[0].tobytes(), start + 1)) >= 0:
        y, x = divmod(start // 3, sheet.shape[1])
        if np.array_equal(sheet[y : y + len(picture), x : x + picture.shape[1]], picture):
            return True
    return False
