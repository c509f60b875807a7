import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tidewise.vision.text.backdrops import clutter


def page(seed):
    random, picture, boxes = np.random.default_rng(seed), Image.new("RGB", (96, 80), "white"), []
    draw = ImageDraw.Draw(picture)
    for row in range(3):
        place, font = (random.integers(2, 30), 4 + 24 * row + random.integers(8)), ImageFont.load_default(13)
        word = "".join(random.choice(list("ABDEGHKMNR2468"), random.integers(3, 7)))
        draw.text(place, word, "black", font)
        boxes.append(np.add(draw.textbbox(place, word, font), (-1, -1, 1, 1)))
    return picture, np.array(boxes, float)


def scene(seed, size=(240, 200)):
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(256, size=(7, 7, 3), dtype=np.uint8)).resize(size, Image.BICUBIC)
    return Image.blend(smooth, clutter(size, random), 0.6)


def product(seed):
    return scene(seed, (96, 96))


def seen(picture, seed):
    """Turned, shifted and tinted."""
    random = np.random.default_rng(seed)
    moved = picture.rotate(random.uniform(-10, 10), translate=random.integers(-6, 6, 2).tolist(), fillcolor="grey")
    return Image.blend(moved, Image.new("RGB", moved.size, tuple(random.integers(256, size=3).tolist())), 0.2)


def carton(words, colour="#2060c0"):
    """One design on white, for look-alikes."""
    picture = Image.new("RGB", (240, 240), "white")
    picture.paste(scene(50, (120, 220)), (60, 10))
    draw = ImageDraw.Draw(picture)
    draw.rectangle((70, 100, 170, 140), colour)
    draw.text((120, 120), words, "white", ImageFont.load_default(20), "mm")
    return picture
