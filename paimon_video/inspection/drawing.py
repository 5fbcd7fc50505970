"""Labelled tiles of cameras, and line plots to go beneath them."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

MARGIN, LINE, PLOT_HEIGHT = 8, 18, 84
INK, FAINT, MARK = "#202124", "#d5d8dc", "#d9480f"

_COLOURS = "#1f6fb2", "#e8710a", "#2e933c", "#c5221f", "#7b4fb5", "#8c564b", "#d6569b", "#12a4af"
_AXIS_WIDTH = 68


@functools.cache
def _font() -> Any:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 12)
    except OSError:
        return ImageFont.load_default(13)


def write(pen: ImageDraw.ImageDraw, at: tuple[float, float], text: str, width: float) -> None:
    """Write one line, cut to `width`."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[:400])
    if _font().getname()[0] != "DejaVu Sans":  # Pillow's own font has no accents.
        text = "".join(
            c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c)
        )
    while text and pen.textlength(text, _font()) > width:
        text = text[:-4] + "..." if len(text) > 4 else ""
    pen.text(at, text, INK, _font())


def tile(pictures: Mapping[str, Image.Image], caption: str) -> Image.Image:
    """Put cameras side by side, each under its name, with `caption` beneath."""
    width = sum(picture.width + 2 for picture in pictures.values()) - 2
    height = max(picture.height for picture in pictures.values())
    image, left = Image.new("RGB", (width, height + 2 * LINE), "white"), 0
    pen = ImageDraw.Draw(image)
    for name, picture in pictures.items():
        write(pen, (left, 1), name, picture.width)
        image.paste(picture, (left, LINE))
        left += picture.width + 2
    write(pen, (0, LINE + height + 1), caption, width)
    return image


class Plots:
    """A plot for each column of `[T, N]` values, over one time axis."""

    def __init__(
        self, columns: Mapping[str, NDArray[Any]], orders: Sequence[int], width: int
    ) -> None:
        self._first, self._last = orders[0], orders[-1]
        self._left, self._right = MARGIN + _AXIS_WIDTH, width - MARGIN
        self._tops = [LINE + n * (PLOT_HEIGHT + LINE + MARGIN) for n in range(len(columns))]
        height = self._tops[-1] + PLOT_HEIGHT + LINE + MARGIN if columns else 0
        self.image = Image.new("RGB", (width, height), "white")
        pen, xs = ImageDraw.Draw(self.image), self._x(np.asarray(orders))
        for top, (name, values) in zip(self._tops, columns.items(), strict=True):
            write(pen, (self._left, top - LINE + 2), name, self._right - self._left)
            pen.rectangle((self._left, top, self._right, top + PLOT_HEIGHT), outline=FAINT)
            finite = values[np.isfinite(values)]
            low, high = (finite.min(), finite.max()) if finite.size else (0, 0)
            write(pen, (MARGIN, top), f"{high:.3g}", _AXIS_WIDTH)
            write(pen, (MARGIN, top + PLOT_HEIGHT - 14), f"{low:.3g}", _AXIS_WIDTH)
            ys = top + 3 + (PLOT_HEIGHT - 6) * ((high - values) / ((high - low) or np.inf))
            for number, line in enumerate(ys.T):
                points = np.c_[xs, line][np.isfinite(line)]
                points = np.r_[points, np.add(points, (4, 0))] if len(points) == 1 else points
                pen.line(points.ravel().tolist(), _COLOURS[number % len(_COLOURS)])
        if columns:
            bottom = self._tops[-1] + PLOT_HEIGHT + 2
            write(pen, (self._left, bottom), str(self._first), 100)
            write(pen, (self._right - 8 * len(str(self._last)), bottom), str(self._last), 100)

    def _x(self, orders: Any) -> Any:
        share = (orders - self._first) / max(self._last - self._first, 1)
        return self._left + share * (self._right - self._left)

    def marked(self, orders: Sequence[int], length: int = PLOT_HEIGHT) -> Image.Image:
        image = self.image.copy()
        pen = ImageDraw.Draw(image)
        for x, bottom in ((self._x(o), top + PLOT_HEIGHT) for o in orders for top in self._tops):
            pen.line((x, bottom - length, x, bottom), MARK, 2)
        return image


def page(title: str, tiles: Sequence[Image.Image], across: int, plots: Image.Image) -> Image.Image:
    step_x, step_y = (max(sizes) + MARGIN for sizes in zip(*(t.size for t in tiles), strict=True))
    bottom = MARGIN + LINE + step_y * -(-len(tiles) // across)
    image = Image.new("RGB", (plots.width, bottom + plots.height), "white")
    write(ImageDraw.Draw(image), (MARGIN, 5), title, plots.width - 2 * MARGIN)
    for number, each in enumerate(tiles):
        row, column = divmod(number, across)
        image.paste(each, (MARGIN + column * step_x, MARGIN + LINE + row * step_y))
    image.paste(plots, (0, bottom))
    return image
