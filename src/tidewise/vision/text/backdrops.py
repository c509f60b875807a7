"""Made-up pictures with no text in them, for rendered text to stand on and to be told from."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

Colour = tuple[int, int, int]


def any_colour(random: np.random.Generator) -> Colour:
    grey, vivid = random.beta(0.6, 0.6) * 255, random.integers(256, size=3)
    red, green, blue = (grey + random.choice([0, 0.3, 1, 1]) * (vivid - grey)).astype(int).tolist()
    return red, green, blue


def paper(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    shades = random.uniform(215, 265) + random.normal(0, random.uniform(0, 10), (4, 3, 1)) + random.normal(0, 3, 3)
    return Image.fromarray(shades.clip(0, 255).astype(np.uint8)).resize(size, Image.Resampling.BILINEAR)


def backdrop(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """A plain colour or a gradient, often with something like a photograph on part or all of it."""
    corners = np.array([any_colour(random) for _ in range(2)], np.uint8)[: random.integers(1, 3)]
    picture = Image.fromarray(corners[None] if random.random() < 0.5 else corners[:, None])
    picture = picture.resize(size, Image.Resampling.BILINEAR)
    if random.random() < 0.75:
        part = size if random.random() < 0.6 else (int(size[0] * random.uniform(0.4, 1)), size[1] // 2)
        picture.paste(clutter(part, random), tuple(random.integers(np.subtract(size, part) + 1).tolist()))
    _shapes(picture, int(random.integers(6)), random)
    return picture


def clutter(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Shapes of all sizes over one another, under noise of all scales: photographs have much the same statistics."""
    picture = Image.new("RGB", size, any_colour(random))
    _shapes(picture, int(random.choice([10, 40, 160])), random)
    for grain in random.choice([1.5, 3, 6, 12, 30, 80], 2):
        shape = int(size[1] / grain / random.uniform(1, 2)) + 2, int(size[0] / grain / random.uniform(1, 2)) + 2
        noise = Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))
        tint = Image.new("RGB", size, any_colour(random))
        strength, cut = random.uniform(0.1, 0.8), random.choice([1, 1, 6])
        levels = ((np.arange(256) - 128) * cut + 128).clip(0, 255) * strength
        picture.paste(tint, mask=noise.resize(size, Image.Resampling.BILINEAR).point(levels.astype(int).tolist()))
    return picture.filter(ImageFilter.BoxBlur(random.uniform(0.3, 2))) if random.random() < 0.5 else picture


def _shapes(picture: Image.Image, count: int, random: np.random.Generator) -> None:
    draw, palette = ImageDraw.Draw(picture), [any_colour(random) for _ in range(6)]
    for radius in np.sort(np.exp(random.uniform(np.log(3), np.log(max(picture.size) / 3), count)))[::-1]:
        centre, kind = random.random(2) * picture.size, random.integers(8)
        colour, reach = palette[random.integers(6)], radius * random.uniform(0.4, 1.4, 2)
        frame, width = [*(centre - reach), *(centre + reach)], int(random.integers(1, 2 + radius // 8))
        points = (centre + random.normal(0, radius, (random.integers(3, 7), 2))).ravel().tolist()
        if kind < 2:
            draw.ellipse(frame, colour)
        elif kind == 2:
            draw.rectangle(frame, colour if random.random() < 0.6 else None, colour, width)
        elif kind < 5:
            draw.polygon(points, colour)
        elif kind == 5:
            draw.line(points[: random.choice([4, 4, 12])], colour, width)
        elif kind == 6:
            draw.arc(frame, random.uniform(0, 360), random.uniform(0, 360), colour, width)
        else:  # a fence, a bar code or a row of windows
            gap, mark = random.uniform(3, 6 + radius / 4), draw.rectangle if random.random() < 0.7 else draw.ellipse
            for x in np.arange(frame[0], frame[2], gap):
                mark([x, frame[1], x + gap * random.uniform(0.1, 0.6), frame[1] + reach[1] / 2], colour)
