"""YOLOv3's loss, and the cheap way to its dearest part.

A prediction that is not responsible for a true box is taught "no text", unless it overlaps some true box by more than
IGNORED_IOU. The usual way to find those compares every prediction with every true box.

An IoU above a half means that the true box covers more than half of the predicted one, and so more than half of its
width and of its height: it holds the predicted centre. That centre is within REACH of its cell. So only the block of
cells under a true box, widened by REACH, can matter to it, whatever the network predicts.
"""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tidewise.contracts.arrays import Array
from tidewise.vision.text.boxes import ANCHORS, CELLS, scales_of, shape_overlaps
from tidewise.vision.text.network import REACH, decode, decode_all

IGNORED_IOU = 0.5  # the blocks are exact for this and anything higher
BOX_WEIGHT = 3.0
ROUNDING = 0.01  # of a cell, by which a block is widened


class Truth(NamedTuple):
    boxes: Array
    """(n, 4), in pixels."""
    pictures: Array
    """Each box's place in the batch."""

    @classmethod
    def of(cls, boxes: Sequence[Array]) -> "Truth":
        return cls(np.concatenate(boxes), np.repeat(np.arange(len(boxes)), [len(each) for each in boxes]))


class _Pairs(NamedTuple):
    """Cells of one scale, each with a true box."""

    truth: Array
    row: Array
    column: Array


Ignoring = Callable[[list[Tensor], Tensor, Truth], Tensor]
"""Gives, as (batch, predictions), which predictions overlap a true box by more than IGNORED_IOU."""


def ignored_in_full(logits: list[Tensor], anchors: Tensor, truth: Truth) -> Tensor:
    """The reference: every prediction against every true box of its picture."""
    predicted = decode_all(logits, anchors)
    ignored = torch.zeros_like(predicted[..., 0], dtype=torch.bool)
    for picture in np.unique(truth.pictures):
        true = predicted.new_tensor(truth.boxes[truth.pictures == picture])
        ignored[picture] = _iou(predicted[picture, :, None], true)[0].amax(1) > IGNORED_IOU
    return ignored


def ignored_in_blocks(logits: list[Tensor], anchors: Tensor, truth: Truth) -> Tensor:
    masks, true = [], logits[0].new_tensor(truth.boxes)
    for scale, grid in enumerate(logits):
        batch, rows, columns = grid.shape[:3]
        pairs = _blocks(truth.boxes, CELLS[scale], columns, rows)
        cells = torch.as_tensor((truth.pictures[pairs.truth] * rows + pairs.row) * columns + pairs.column).to(
            grid.device
        )
        places = grid.new_tensor(np.stack([pairs.column, pairs.row], 1))[:, None]
        chosen = grid.flatten(0, 2).index_select(0, cells)
        predicted = decode(chosen, places, grid.new_tensor(CELLS[scale]), anchors[scale])
        near = _iou(predicted, true.index_select(0, torch.as_tensor(pairs.truth).to(grid.device))[:, None])[0]
        pair, anchor = (near > IGNORED_IOU).nonzero(as_tuple=True)
        mask = torch.zeros(batch * rows * columns, ANCHORS, dtype=torch.bool, device=grid.device)
        mask[cells[pair], anchor] = True
        masks.append(mask.view(batch, -1))
    return torch.cat(masks, 1)


def yolo_loss(logits: list[Tensor], anchors: Tensor, truth: Truth, ignoring: Ignoring = ignored_in_blocks) -> Tensor:
    """Cross-entropy for text, and generalised IoU for the responsible predictions' boxes, per such prediction."""
    flat = torch.cat([grid.flatten(1, 3) for grid in logits], 1)
    with torch.no_grad():
        weights = (~ignoring(logits, anchors, truth)).flatten().to(flat.dtype)
    slots, *geometry, true = _responsible([grid.shape[1:3] for grid in logits], anchors.cpu().numpy(), truth)
    chosen, flat = torch.as_tensor(slots).to(flat.device), flat.flatten(0, 1)
    predicted = decode(flat.index_select(0, chosen), *map(flat.new_tensor, geometry))
    wanted = torch.zeros_like(weights)
    wanted[chosen] = weights[chosen] = 1
    text = functional.binary_cross_entropy_with_logits(flat[:, 4], wanted, weights, reduction="sum")
    return (text + BOX_WEIGHT * (1 - _generalised_iou(predicted, flat.new_tensor(true))).sum()) / max(len(slots), 16)


def _blocks(boxes: Array, cell: tuple[int, int], columns: int, rows: int) -> _Pairs:
    margin = np.add(REACH, ROUNDING)
    first = np.floor(boxes[:, :2] / cell - margin).astype(np.int64).clip(0)
    last = np.minimum(np.floor(boxes[:, 2:] / cell + margin).astype(np.int64), (columns - 1, rows - 1))
    across, down = (last - first + 1).clip(0).T
    counts = across * down
    truth = np.repeat(np.arange(len(boxes)), counts)
    row, column = np.divmod(np.arange(len(truth)) - (counts.cumsum() - counts)[truth], across[truth])
    return _Pairs(truth, first[truth, 1] + row, first[truth, 0] + column)


def _responsible(grids: Sequence[Sequence[int]], anchors: Array, truth: Truth) -> tuple[Array, ...]:
    """For a true box, its best anchor in the two cells nearest to its centre; in the four, if it is two rows high.

    Returns places in the flattened batch, and for each the place, cell, anchor and true box."""
    sizes, centres = truth.boxes[:, 2:] - truth.boxes[:, :2], (truth.boxes[:, 2:] + truth.boxes[:, :2]) / 2
    scale = scales_of(sizes[:, 1])
    anchor = shape_overlaps(sizes, anchors[scale]).argmax(1)
    shapes, cells = np.array(grids)[:, ::-1], np.array(CELLS)[scale]
    starts = np.concatenate([[0], (shapes.prod(1) * ANCHORS).cumsum()])
    spread = np.where(sizes >= (0, 2 * CELLS[-1][1]), 0.5, 0)
    places = np.concatenate([centres / cells + spread * way for way in product((-1, 1), repeat=2)])
    box = np.tile(np.arange(len(sizes)), 4)
    scale, anchor = scale[box], anchor[box]
    places = np.floor(places).astype(np.int64).clip(0, shapes[scale] - 1)
    within = (places[:, 1] * shapes[scale, 0] + places[:, 0]) * ANCHORS + anchor
    slots, first = np.unique(truth.pictures[box] * starts[-1] + starts[scale] + within, return_index=True)
    return slots, places[first], cells[box[first]], anchors[scale, anchor][first], truth.boxes[box[first]]


def _iou(these: Tensor, those: Tensor) -> tuple[Tensor, Tensor]:
    """And the union. The shapes broadcast."""
    (ax0, ay0, ax1, ay1), (bx0, by0, bx1, by1) = these.unbind(-1), those.unbind(-1)
    across = (torch.minimum(ax1, bx1) - torch.maximum(ax0, bx0)).clamp(min=0)
    shared = across * (torch.minimum(ay1, by1) - torch.maximum(ay0, by0)).clamp(min=0)
    union = (ax1 - ax0) * (ay1 - ay0) + (bx1 - bx0) * (by1 - by0) - shared
    return shared / union, union


def _generalised_iou(these: Tensor, those: Tensor) -> Tensor:
    iou, union = _iou(these, those)
    hull = torch.maximum(these[:, 2:], those[:, 2:]) - torch.minimum(these[:, :2], those[:, :2])
    return iou - 1 + union / (hull[:, 0] * hull[:, 1])
