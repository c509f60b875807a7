"""Training inputs. Pictures are packed side by side on a square canvas, since padding would waste half of a step."""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.vision.text.loss import Truth

Scene = tuple[Image.Image, Array]
"""A picture and its boxes."""
Source = Callable[[np.random.Generator, int], Scene]
"""Draws a scene for a canvas of that side."""

LEAST_ROOM = 48  # pixels; a narrower strip stays empty
LEAST_SIDE = 2.0
LEAST_HEIGHT_SEEN = 0.5


def batches(source: Source, side: int, size: int, random: np.random.Generator) -> Iterator[tuple[Array, Truth]]:
    while True:
        pixels, boxes = zip(*(canvas(source, side, random) for _ in range(size)), strict=True)
        yield np.stack(pixels), Truth.of(boxes)


def canvas(source: Source, side: int, random: np.random.Generator) -> tuple[Array, Array]:
    pixels, found = np.full((side, side, 3), random.integers(256), np.uint8), [np.zeros((0, 4), np.float32)]
    rooms = [(0, 0, side, side)]
    while rooms:
        left, top, right, bottom = rooms.pop()
        picture, boxes = source(random, side)
        width, height = min(picture.width, right - left), min(picture.height, bottom - top)
        x, y = int(random.integers(picture.width - width + 1)), int(random.integers(picture.height - height + 1))
        part = picture.crop((x, y, x + width, y + height))
        pixels[top : top + height, left : left + width] = _relit(part, random)
        found.append(visible(boxes - (x, y, x, y), width, height) + np.array((left, top, left, top)))
        rest = (left + width, top, right, bottom), (left, top + height, left + width, bottom)
        rooms += [room for room in rest if min(room[2] - room[0], room[3] - room[1]) >= LEAST_ROOM]
    return pixels, np.concatenate(found).astype(np.float32)


def visible(boxes: Array, width: int, height: int) -> Array:
    """Cut to the frame. A line that has lost most of its height is no longer one."""
    cut = boxes.clip(0, (width, height, width, height))
    sizes = cut[:, 2:] - cut[:, :2]
    kept: Array = cut[(sizes.min(1) >= LEAST_SIDE) & (sizes[:, 1] >= LEAST_HEIGHT_SEEN * (boxes[:, 3] - boxes[:, 1]))]
    return kept


def _relit(picture: Image.Image, random: np.random.Generator) -> Array:
    levels = np.linspace(0, 1, 256) ** np.exp(random.uniform(-0.5, 0.6))
    dark, light = random.uniform(0, 50) + random.normal(0, 4, 3), random.uniform(205, 270) + random.normal(0, 4, 3)
    table = (dark[:, None] + (light - dark)[:, None] * levels).clip(0, 255).astype(np.uint8)
    return np.asarray(picture.point(table.ravel().tolist()))
