"""Fonts and legends for pictures."""

import contextlib
import functools
from collections.abc import Sequence

from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, ...]
#: A name and its colour.
Entry = tuple[str, Colour]
# The largest part of a picture's height that a legend covers.
_MAX_LEGEND_HEIGHT = 0.25


@functools.cache
def _font_file(letters: frozenset[str]) -> str:
    default = font_manager.findfont("DejaVu Sans")
    installed = sorted(font_manager.fontManager.ttflist, key=lambda font: font.style != "normal")
    # Matplotlib's Last Resort font claims every letter, and draws boxes.
    for path in [default, *[font.fname for font in installed if "Last Resort" not in font.name]]:
        with contextlib.suppress(OSError, RuntimeError):  # Matplotlib's list can be out of date.
            face = ft2font.FT2Font(path)
            if face.scalable and all(face.get_char_index(ord(letter)) for letter in letters):
                return str(path)
    return str(default)


def font_file(text: str) -> str:
    """Matplotlib's DejaVu Sans, or else an installed font that has the text's letters."""
    return _font_file(frozenset(letter for letter in text if not letter.isascii()))


def font_for(text: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_file(text), size)


def text_size(picture: Image.Image) -> int:
    return max(max(picture.size) // 50, 10)


def one_line(text: str) -> str:
    return " ".join(text.split())


def draw_legend(picture: Image.Image, entries: Sequence[Entry], size: int | None = None) -> None:
    """In rows along the bottom. Where space runs out, it says how many entries are left."""
    size = size or text_size(picture)
    row_height, gap = size * 3 // 2, size // 2
    max_rows = max(int(picture.height * _MAX_LEGEND_HEIGHT) // row_height, 1)
    placed: list[tuple[float, int, str, Colour | None]] = []
    x, row = float(gap), 0
    for name, colour in entries:
        name = one_line(name)
        width = size + 3 * gap + font_for(name, size).getlength(name)
        if x + width - gap > picture.width and x > gap:
            x, row = gap, row + 1
        if row == max_rows:
            while len(placed) > 1 and placed[-1][0] > picture.width - 6 * size:
                placed.pop()
            placed[-1] = *placed[-1][:2], f"{len(entries) - len(placed) + 1} more", None
            break
        placed.append((x, row, name, colour))
        x += width
    if not placed:
        return
    pen, top = ImageDraw.Draw(picture, "RGBA"), picture.height - (placed[-1][1] + 1) * row_height
    pen.rectangle((0, top, *picture.size), (0, 0, 0, 180))
    for x, row, name, swatch in placed:
        middle = top + (row + 0.5) * row_height
        if swatch:
            pen.rectangle((x, middle - size / 2, x + size, middle + size / 2), swatch, "white")
        pen.text((x + size + gap, middle), name, "white", font_for(name, size), anchor="lm")
