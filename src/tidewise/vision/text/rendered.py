"""Rendered ads and printed pages with their boxes, so that training needs no labels."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageStat

from tidewise.vision.text.backdrops import Colour, any_colour, backdrop, paper
from tidewise.vision.text.boxes import shared_areas
from tidewise.vision.text.canvas import Scene, visible
from tidewise.vision.text.lettering import Lettering

PAGE_SHARE = 0.3
TALLEST = 80  # pixels; taller text is found in a smaller copy of its picture
LEAST_CONTRAST = 55  # in grey levels
MARGIN = 0.12  # around the ink, in heights: people draw boxes so, and OCR engines expect it


class Rendered:
    def __init__(self) -> None:
        self._lettering = Lettering()

    def __call__(self, random: np.random.Generator, side: int) -> Scene:
        size = int(side * random.uniform(0.5, 1.3)), int(side * random.uniform(0.45, 1.2))
        page = random.random() < PAGE_SHARE
        sheet = _Sheet((paper if page else backdrop)(size, random), self._lettering, random)
        sheet.print_page() if page else sheet.lay_out_ad()
        return _worn(sheet.picture, random), visible(np.reshape(sheet.boxes, (-1, 4)), *size)


class _Sheet:
    def __init__(self, picture: Image.Image, lettering: Lettering, random: np.random.Generator) -> None:
        self.picture, self._lettering, self._random = picture, lettering, random
        self.boxes: list[list[float]] = []

    def print_page(self) -> None:
        random, (width, bottom) = self._random, self.picture.size
        usual, pitch, y = np.exp(random.uniform(np.log(5), np.log(18))), random.uniform(1.25, 2), random.uniform(0, 40)
        shade, margin = int(random.uniform(0, 130)), random.uniform(0.02, 0.15) * width
        while y < bottom - usual:
            height, kind = usual * random.choice([1, 1, 1, 1, 1, 1.2, 1.6]), random.random()
            if kind < 0.1:
                dash = random.uniform(3, 8)
                for x in np.arange(margin, width - margin, dash):
                    ImageDraw.Draw(self.picture).line([x, y + 2, x + dash * (0.5 + (kind < 0.04)), y + 2], (shade,) * 3)
            elif kind < 0.85:
                columns, x = int(random.choice([1, 1, 2, 2, 3, 4])), margin
                for column in range(1, columns + 1):
                    end = margin + (width - 2 * margin) * column / columns
                    if mask := self._line(height, end - x, 8 if columns == 1 else 3):
                        left = x + (end - x - mask.width) * random.choice([0, 0.5, 1])
                        self._put(mask, int(left), int(y), (shade, shade, shade))
                        x = max(end, left + mask.width + 2 * height)
            y += height * pitch

    def lay_out_ad(self) -> None:
        random, taken = self._random, np.zeros((0, 4))
        for _ in range(random.choice([0, 3, 10, 20, 20])):
            height = np.exp(random.uniform(np.log(7), np.log(min(TALLEST, max(self.picture.height / 3, 8)))))
            room, pitch = self.picture.width * random.uniform(0.5, 1), height * random.uniform(1.12, 1.8)
            lines = (self._line(height, room, 6) for _ in range(random.choice([1, 1, 1, 2, 3, 4])))
            if not (masks := [mask for mask in lines if mask]):
                continue
            size = np.array([max(mask.width for mask in masks), pitch * (len(masks) - 1) + masks[-1].height])
            corner = random.random(2) * (self.picture.size - size)
            block = np.concatenate([corner, corner + size]) + np.array([-1, -0.3, 1, 0.3]) * height
            if corner.min() < 0 or shared_areas(block[None], taken).any():
                continue
            taken = np.vstack([taken, block])
            if random.random() < 0.35:  # a button or a banner
                ImageDraw.Draw(self.picture).rounded_rectangle(block.tolist(), height // 3, any_colour(random))
            ink, align = self._ink(block.tolist()), random.choice([0, 0.5, 0.5, 1])
            for row, mask in enumerate(masks):
                self._put(mask, int(corner[0] + align * (size[0] - mask.width)), int(corner[1] + row * pitch), ink)

    def _line(self, height: float, room: float, most_words: int) -> Image.Image | None:
        random = self._random
        for words in range(random.integers(1, 1 + np.clip(room / height // 3, 1, most_words)), 0, -1):
            mask = self._lettering.line(words, random)
            width = mask.width * height / mask.height * random.uniform(0.65, 1.15)
            if 2 <= width <= room:
                mask = mask.resize((int(width), round(height)), Image.Resampling.BILINEAR, reducing_gap=2)
                if random.random() < 0.15:
                    slope = np.degrees(height / width) * random.uniform(-0.25, 0.25)
                    mask = mask.rotate(np.clip(slope, -8, 8), Image.Resampling.BILINEAR, expand=True)
                return mask
        return None

    def _ink(self, block: list[float]) -> Colour:
        left, top, right, bottom = np.clip(block, 0, self.picture.size * 2)
        behind = ImageStat.Stat(self.picture.crop((left, top, right, bottom)).convert("L"))
        for _ in range(6):
            ink = any_colour(self._random)
            if abs(np.dot(ink, (0.3, 0.59, 0.11)) - behind.mean[0]) > LEAST_CONTRAST + behind.stddev[0]:
                return ink
        return (0, 0, 0) if behind.mean[0] > 128 else (255, 255, 255)

    def _put(self, mask: Image.Image, x: int, y: int, ink: Colour) -> None:
        if mask.height > 16 and self._random.random() < 0.2:
            shadow = 1 + mask.height // 20
            self.picture.paste((0, 0, 0) if sum(ink) > 300 else (255, 255, 255), (x + shadow, y + shadow), mask)
        self.picture.paste(ink, (x, y), mask)
        margin = MARGIN * min(mask.height, 30)
        self.boxes.append([x - margin, y - margin, x + mask.width + margin, y + mask.height + margin])


def _worn(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    if random.random() < 0.3:
        picture = picture.filter(ImageFilter.BoxBlur(random.uniform(0.2, 1.1)))
    if random.random() < 0.5:
        picture.save(file := io.BytesIO(), "JPEG", quality=int(random.integers(25, 90)))
        return Image.open(file)
    return picture
