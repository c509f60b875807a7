"""Boxes as rows of (x0, y0, x1, y1): overlap, suppression, scoring against the truth, and fitting anchors."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tidewise.contracts.arrays import Array

CELLS = ((8, 4), (16, 8), (32, 16))
"""Width and height at each scale. The paper's are as wide, but square, and lines of small print would share them."""
ANCHORS = 3
"""For each scale."""
SAME_IOU = 0.3  # lines of text hardly overlap
SAME_COVER = 0.7
VOTING_IOU = 0.5


class Quality(NamedTuple):
    precision: float
    recall: float
    f1: float


def areas(boxes: Array) -> Array:
    sizes: Array = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return sizes


def shared_areas(these: Array, those: Array) -> Array:
    sides = np.minimum(these[:, None, 2:], those[:, 2:]) - np.maximum(these[:, None, :2], those[:, :2])
    shared: Array = sides.clip(0).prod(2)
    return shared


def overlaps(these: Array, those: Array) -> Array:
    """Intersection over union, of shape (these, those)."""
    shared = shared_areas(these, those)
    ratios: Array = shared / np.maximum(areas(these)[:, None] + areas(those) - shared, 1e-9)
    return ratios


def suppress(boxes: Array, scores: Array) -> tuple[Array, Array]:
    """Keep the surest box of each line, moved to the mean of those that agree with it."""
    order = np.argsort(-scores, kind="stable")
    boxes, scores, kept = boxes[order], scores[order], []
    while len(boxes):
        shared, sizes = shared_areas(boxes[:1], boxes)[0], areas(boxes)
        iou = shared / np.maximum(sizes[0] + sizes - shared, 1e-9)
        iou[0] = 1
        votes = scores**2 * (iou > VOTING_IOU)
        kept.append([*(votes @ boxes / votes.sum()), scores[0]])
        others = (iou <= SAME_IOU) & (shared <= SAME_COVER * np.minimum(sizes, sizes[0]))
        boxes, scores = boxes[others], scores[others]
    table = np.array(kept, np.float32).reshape(-1, 5)
    return table[:, :4], table[:, 4]


def quality(pictures: Iterable[tuple[Array, Array]], least_iou: float = 0.5) -> Quality:
    """Over (found, true) for each picture. In the order found, a box takes the free true box that it fits best."""
    hits = found_count = true_count = 0
    for found, true in pictures:
        found_count, true_count = found_count + len(found), true_count + len(true)
        table = overlaps(found, true)
        for row in table if len(true) else ():
            if row.max() >= least_iou:
                hits += 1
                table[:, row.argmax()] = 0
    return Quality(hits / max(found_count, 1), hits / max(true_count, 1), 2 * hits / max(found_count + true_count, 1))


def scales_of(heights: Array) -> Array:
    """The coarsest scale at which two lines of that height cannot share a cell."""
    return np.searchsorted([height for _, height in CELLS[1:]], heights, side="right")


def shape_overlaps(sizes: Array, anchors: Array) -> Array:
    """IoU of (n, 2) widths and heights with (k, 2) or (n, k, 2) anchors, centre on centre."""
    shared = np.minimum(sizes[:, None], anchors).prod(-1)
    ratios: Array = shared / (sizes.prod(1)[:, None] + anchors.prod(-1) - shared)
    return ratios


def fit_anchors(boxes: Array, rounds: int = 30) -> Array:
    """k-means on 1 - IoU among each scale's boxes. Returns (scales, ANCHORS, 2) widths and heights."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    anchors = np.array([[(1.5 * height * 3**k, 1.5 * height) for k in range(ANCHORS)] for _, height in CELLS])
    for scale, centres in enumerate(anchors):
        own = sizes[scales_of(sizes[:, 1]) == scale]
        if len(own) < ANCHORS:
            continue
        centres[:] = [part[len(part) // 2] for part in np.array_split(own[np.argsort(own.prod(1))], ANCHORS)]
        for _ in range(rounds):
            nearest = shape_overlaps(own, centres).argmax(1)
            for anchor in np.unique(nearest):
                centres[anchor] = np.median(own[nearest == anchor], axis=0)
    return anchors.astype(np.float32)
