"""Lines of made-up text, set in this machine's fonts."""

import os
import string
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

FONT_FOLDERS = (
    "/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts", "/System/Library/Fonts",
    "/Library/Fonts", "~/Library/Fonts", "$WINDIR/Fonts",
)  # fmt: skip
MAX_FONTS = 150
FONT_SIZE = 44
KEPT_LINES, FRESH_SHARE = 3000, 0.15  # setting a line takes ten times as long as scaling one
VOWELS, CONSONANTS = "aaaeeeeiiioouy", "bccddfghhjklllmmnnnppqrrrsssttttvwxz"


class Lettering:
    def __init__(self) -> None:
        self._fonts = list(_fonts())
        self._lines: dict[int, list[Image.Image]] = {}

    def line(self, words: int, random: np.random.Generator) -> Image.Image:
        """A mask, cut to its ink."""
        kept = self._lines.setdefault(words, [])
        if len(kept) > 20 and random.random() > FRESH_SHARE:
            return kept[random.integers(len(kept))]
        font, text = self._fonts[random.integers(len(self._fonts))], _text(words, random)
        if random.random() < 0.04 and len(text) < 12:
            text = " ".join(text)
        stroke = int(random.choice([0, 0, 0, 0, 1, 2]))
        mask = Image.new("L", (int(font.getlength(text)) + FONT_SIZE, 2 * FONT_SIZE))
        ImageDraw.Draw(mask).text((FONT_SIZE // 2, FONT_SIZE // 4), text, 255, font, stroke_width=stroke)
        kept.append(mask := mask.crop(mask.getbbox()))
        del kept[: -KEPT_LINES // len(self._lines)]
        return mask


def _text(words: int, random: np.random.Generator) -> str:
    case = (str.upper, str.upper, str.title, str.capitalize, str.lower)[random.integers(5)]
    return case(" ".join(_word(random) for _ in range(words))) + str(random.choice(list("!.:,?") + [""] * 15))


def _word(random: np.random.Generator) -> str:
    if random.random() < 0.25:
        form = str(random.choice(["#", "##", "#.##", "##.##", "$##", "##%", "##/##/####", "######", "(###)", "##-###"]))
        return "".join(string.digits[random.integers(10)] if char == "#" else char for char in form)
    sets = [VOWELS if random.random() < 0.4 else CONSONANTS for _ in range(random.integers(2, 10))]
    return "".join(letters[random.integers(len(letters))] for letters in sets)


def _fonts() -> Iterator[ImageFont.FreeTypeFont]:
    """Pillow's own, and those installed that have Latin letters."""
    default = ImageFont.load_default(FONT_SIZE)
    assert isinstance(default, ImageFont.FreeTypeFont)
    yield default
    folders = (Path(os.path.expandvars(folder)).expanduser() for folder in FONT_FOLDERS)
    files = sorted(file for folder in folders for file in folder.rglob("*.[otOT][tT][fcFC]"))
    for file in files[:: len(files) // MAX_FONTS + 1]:
        with suppress(OSError):
            font = ImageFont.truetype(file, FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
            x, tall, deep = (font.getbbox(letter) for letter in "xlp")
            if tall[1] < x[1] - 2 and deep[3] > x[3] + 2:
                yield font
