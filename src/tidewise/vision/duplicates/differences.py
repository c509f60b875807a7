"""Where two aligned pictures differ by more than resizing, compression and a change of exposure explain."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from tidewise.contracts.arrays import Array

CELL = 4  # pixels
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
CHROMA = np.array([[-0.169, 0.5], [-0.331, -0.419], [0.5, -0.081]], np.float32)
MAX_GAIN, MAX_OFFSET, MAX_SATURATION = 1.45, 50, 1.35
GREY = 2.5  # the most chroma that a grey picture has
FLAT_ERROR, EDGE_ERROR = 6.0, 0.25
"""What is allowed in a cell: grey levels, and a share of the contrast around it."""
OVER_NOISE, TOLERANCE = 4.0, (1.1, 2.2)
"""That is scaled to some times the pair's own usual error, within bounds: clean copies are held to more."""
LEAST_DETAIL = 1.0  # grey levels a pixel


class Differences(NamedTuple):
    """For each cell."""

    excess: Array
    """By what share the difference passes what is allowed, or 0."""
    detailed: Array
    """Both pictures have something there, beyond one even gradient."""
    agreeing: Array
    """And it is the same thing."""


def differences(these: Array, those: Array) -> Differences:
    """Both are float32 RGB of one shape, in whole cells."""
    a, b = these @ LUMA, those @ LUMA
    slopes = _slopes(these), _slopes(those)
    energies = [_cells(np.einsum("...k,...k", each, each)) for each in slopes]
    detailed = np.minimum(*energies) > 3 * LEAST_DETAIL**2
    alike = detailed & (_cells(np.einsum("...k,...k", *slopes)) > 0.35 * (energies[0] + energies[1]))
    these, those = _exposed_alike(these, those, _cells(a), _cells(b), alike)
    a, b = these @ LUMA, those @ LUMA
    contrast = _contrast(a, b)
    excess = _excess(np.sqrt(_cells((a - b) ** 2)) / (FLAT_ERROR + EDGE_ERROR * contrast), detailed)
    p, q = these @ CHROMA, those @ CHROMA
    if min(np.abs(_cells(p)).max(), np.abs(_cells(q)).max()) > GREY:
        vivid = _contrast(p[..., 0], q[..., 0]) + _contrast(p[..., 1], q[..., 1])
        p, q = _cells(p), _cells(q)
        gain = np.median((np.abs(q[alike]).sum(1) + 2) / (np.abs(p[alike]).sum(1) + 2)) if alike.any() else 1
        error = np.linalg.norm(p * np.clip(gain, 1 / MAX_SATURATION, MAX_SATURATION) - q, axis=2)
        excess = np.maximum(excess, _excess(error / (FLAT_ERROR + EDGE_ERROR * (vivid + contrast / 8)), detailed))
    return Differences(excess, detailed, alike & (excess == 0))


def _excess(errors: Array, detailed: Array) -> Array:
    usual = np.median(errors[detailed]) if detailed.any() else 0
    excess: Array = (errors / np.clip(OVER_NOISE * usual, *TOLERANCE) - 1).clip(0)
    return excess


def _exposed_alike(these: Array, those: Array, a: Array, b: Array, alike: Array) -> tuple[Array, Array]:
    """One gain and offset for all channels, given to the darker picture, since the brighter may have been clipped."""
    if alike.sum() < 8:
        return these, those
    a, b = a[alike], b[alike]
    if np.median(a - b) > 0:
        return _exposed_alike(those, these, b, a, np.ones(len(a), bool))[::-1]
    gain, offset = 1.0, float(np.median(b - a))
    for spread in (16, 8, 4):
        weights = 1 / (1 + ((gain * a + offset - b) / spread) ** 2) ** 2
        mean_a, mean_b = weights @ a / weights.sum(), weights @ b / weights.sum()
        gain = (weights @ ((a - mean_a) * (b - mean_b)) + 100) / (weights @ (a - mean_a) ** 2 + 100)
        gain = float(np.clip(gain, 1 / MAX_GAIN, MAX_GAIN))
        offset = float(np.clip(mean_b - gain * mean_a, -MAX_OFFSET, MAX_OFFSET))
    return (these * gain + offset).clip(0, 255), those


def _slopes(pixels: Array) -> Array:
    slopes = np.zeros((*pixels.shape[:2], 6), np.float32)
    slopes[1:-1, :, :3], slopes[:, 1:-1, 3:] = pixels[2:] - pixels[:-2], pixels[:, 2:] - pixels[:, :-2]
    even = np.median(slopes[2::CELL, 2::CELL], axis=(0, 1))
    slopes[1:-1, :, :3] -= even[:3]
    slopes[:, 1:-1, 3:] -= even[3:]
    return slopes / 2


def _contrast(a: Array, b: Array) -> Array:
    """The lower of the two pictures' standard deviations around each cell: what only one has is a difference."""
    spreads = [np.sqrt((_around(_cells(each**2)) - _around(_cells(each)) ** 2).clip(0)) for each in (a, b)]
    lower: Array = np.minimum(*spreads)
    return lower


def _around(cells: Array) -> Array:
    for _ in range(2):
        wide = np.concatenate([cells[:1], cells, cells[-1:]])
        cells = ((wide[:-2] + wide[2:]) / 6 + cells * (2 / 3)).T
    return cells


def _cells(pixels: Array) -> Array:
    rows = pixels.reshape(-1, CELL, *pixels.shape[1:]).sum(1)
    means: Array = reduce(np.add, (rows[:, k::CELL] for k in range(CELL))) / CELL**2
    return means
