"""Whether two pictures are copies of one, judged on their pixels once they are aligned."""

from enum import Enum
from typing import NamedTuple

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.vision.duplicates.alignment import WHOLE, overlap, refined
from tidewise.vision.duplicates.banners import banner_cells
from tidewise.vision.duplicates.differences import CELL, LUMA, differences

LEAST_SHARED = 0.55, 0.22
"""Of the picture that is shared more, and of the other."""
MAX_COVERED = 0.55
REDUCTION = 1.5  # below the smaller picture's own resolution, where resampling and compression do least
MOST_PIXELS = 160**2
RIM = 0.015  # left out on each side, for frames and rounding
EXCUSED, CLEAR = 1.5, 6.0
"""Total excess outside banners that a copy may have, and from which two pictures clearly differ."""
LEAST_AGREEING = 0.02  # of the cells, in the middle
LEAST_ALIGNED = 0.3  # of the detailed cells
FLAT_LEVELS, FLAT_SHAPE = 4.0, 0.05


class Verdict(Enum):
    COPIES = "copies"
    LOOK_ALIKES = "look-alikes"
    """They line up, and differ in what they show."""
    UNCLEAR = "unclear"
    UNRELATED = "unrelated"


class View(NamedTuple):
    picture: Image.Image
    size: tuple[int, int]
    """Of the file, which `picture` may be a stretched thumbnail of."""


def judge(one: View, other: View, placing: Array) -> Verdict:
    boxes = overlap(placing)
    shares = sorted(float(np.prod(box[2:] - box[:2])) for box in boxes)
    if shares[1] < LEAST_SHARED[0] or shares[0] < LEAST_SHARED[1]:
        return Verdict.UNRELATED
    pixels = _on_one_grid(one, other, boxes)
    nudge = refined(pixels[0] @ LUMA, pixels[1] @ LUMA, WHOLE, 5.0, 6)[0][:4]
    if np.abs(nudge - WHOLE).max() * max(pixels[0].shape) > 0.15:
        boxes = overlap(_nudged(nudge, boxes))
        if min((box[2:] - box[:2]).min() for box in boxes) < 0.1:
            return Verdict.UNRELATED
        pixels = _on_one_grid(one, other, boxes)
    excess, detailed, agreeing = differences(*pixels)
    rows = len(excess)
    if agreeing.sum() < LEAST_ALIGNED * detailed.sum() and detailed.mean() > 0.2:
        return Verdict.UNRELATED
    covered = banner_cells(excess, pixels, boxes)
    if (left := excess[~covered].sum()) > EXCUSED:
        return Verdict.LOOK_ALIKES if left > CLEAR and agreeing.mean() > LEAST_AGREEING else Verdict.UNCLEAR
    shown = (agreeing & ~covered)[rows // 4 : rows - rows // 4].sum() >= LEAST_AGREEING * excess.size
    return Verdict.COPIES if shown and covered.mean() <= MAX_COVERED else Verdict.UNCLEAR


def same_as_they_are(one: View, other: View) -> bool:
    """With no crop, banner or stretch. Flat pictures are copies only so, since any of those would fit them."""
    if abs(np.log(one.size[0] * other.size[1] / (one.size[1] * other.size[0]))) > FLAT_SHAPE:
        return False
    these, those = _on_one_grid(one, other, overlap(WHOLE))
    return bool(np.abs(these - those).mean() <= FLAT_LEVELS and differences(these, those).excess.sum() <= EXCUSED)


def _trimmed(box: Array) -> Array:
    margin = RIM * (box[2:] - box[:2])
    return np.concatenate([box[:2] + margin, box[2:] - margin])


def _nudged(nudge: Array, boxes: tuple[Array, Array]) -> Array:
    """The placing of the whole pictures, given that of the parts on the grid."""
    first, second = map(_trimmed, boxes)
    scale = nudge[:2] * (second[2:] - second[:2]) / (first[2:] - first[:2])
    return np.concatenate([scale, second[:2] + nudge[2:] * (second[2:] - second[:2]) - scale * first[:2]])


def _on_one_grid(one: View, other: View, boxes: tuple[Array, Array]) -> tuple[Array, Array]:
    parts = [(view, _trimmed(box)) for view, box in zip((one, other), boxes, strict=True)]
    size = (
        np.min([np.minimum(view.size, view.picture.size) * (box[2:] - box[:2]) for view, box in parts], 0) / REDUCTION
    )
    size *= min(1, np.sqrt(MOST_PIXELS / size.prod()))
    width, height = (CELL * np.maximum(size / CELL, 4).round().astype(int)).tolist()
    these, those = (
        np.asarray(
            view.picture.resize((width, height), Image.Resampling.BILINEAR, tuple(box * (view.picture.size * 2))),
            np.float32,
        )
        for view, box in parts
    )
    return these, those
