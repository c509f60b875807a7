"""Telling a banner laid over a picture from a change in what the picture shows."""

from collections.abc import Iterator

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.vision.duplicates.differences import CELL

MAX_BANNER, ANY_BANNER, CAPTION, CORNER = 0.36, 0.25, 0.17, 0.32
"""Depths, as shares of a picture: of a plain banner, of any full-width one, of loose text, and of a corner's badge."""
SOLID, PLAIN, NEAR_LEVELS = 0.75, 0.45, 24


def banner_cells(excess: Array, pixels: tuple[Array, Array], boxes: tuple[Array, Array]) -> Array:
    """Which cells lie in banners that run across, or else in ones that run down. `boxes` say what part of each whole
    picture the `pixels` are."""
    across = _bands(excess, pixels, boxes, True)
    if not excess[~across].any():
        return across
    turned = pixels[0].swapaxes(0, 1), pixels[1].swapaxes(0, 1)
    down = _bands(excess.T, turned, (boxes[0][[1, 0, 3, 2]], boxes[1][[1, 0, 3, 2]]), False).T
    return down if excess[~down].sum() < excess[~across].sum() else across


def _bands(excess: Array, pixels: tuple[Array, Array], boxes: tuple[Array, Array], across: bool) -> Array:
    covered, (rows, columns) = np.zeros(excess.shape, bool), excess.shape
    for first, end in _runs(excess.sum(1) > 0.3):
        differing = excess[first:end] > 0
        left, right = np.flatnonzero(differing.any(0))[[0, -1]] + (0, 1)
        trim = CELL if end - first > 2 else 0  # the first and last rows are only partly under it
        for picture, (x0, y0, x1, y1) in zip(pixels, boxes, strict=True):
            top, bottom = (y0 + (y1 - y0) * (row / rows) for row in (first + 0.5, end - 0.5))
            if bottom - top > MAX_BANNER:
                continue
            depth = min(bottom, 1 - top)
            sideways = min(x0 + (x1 - x0) * (right - 0.5) / columns, 1 - x0 - (x1 - x0) * (left + 0.5) / columns)
            solid = differing.mean(1).max() >= SOLID and np.sort(differing.mean(1))[len(differing) // 2] >= SOLID
            band = picture[first * CELL + trim : end * CELL - trim].reshape(-1, 3)
            if (
                (across and (depth <= CAPTION or max(depth, sideways) <= CORNER or (solid and depth <= ANY_BANNER)))
                or (solid and _plain(band))
                or (depth <= MAX_BANNER and _lettering(band))
            ):
                covered[first:end] = True
    return covered


def _runs(marks: Array) -> Iterator[list[int]]:
    yield from np.flatnonzero(np.diff(marks, prepend=False, append=False)).reshape(-1, 2).tolist()


def _plain(band: Array) -> bool:
    """Mostly of one colour."""
    return bool((np.abs(band - np.median(band, axis=0)).max(1) < NEAR_LEVELS).mean() >= PLAIN)


def _lettering(band: Array) -> bool:
    """One ink on one colour: a banner that differs only in its words, or in nothing else from a like background."""
    offsets = band - np.median(band, axis=0)
    ink = offsets.T @ np.linalg.norm(offsets, axis=1)
    ink /= np.linalg.norm(ink) + 1e-6
    stray = np.linalg.norm(offsets - np.outer(offsets @ ink, ink), axis=1) > NEAR_LEVELS
    return _plain(band) and bool(stray.mean() < 0.02)
