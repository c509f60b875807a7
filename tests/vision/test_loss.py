import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tidewise.vision.text.boxes import ANCHORS, CELLS, fit_anchors, quality, suppress
from tidewise.vision.text.loss import Truth, ignored_in_blocks, ignored_in_full, yolo_loss
from tidewise.vision.text.network import decode_all


def case(seed, width, height, spread, counts):
    """Half of the true boxes are near predictions, so that many overlaps are close to the threshold."""
    random = np.random.default_rng(seed)
    anchors = torch.tensor(np.exp(random.uniform(1, 4.5, (len(CELLS), ANCHORS, 2))), dtype=torch.float32)
    shapes = [(len(counts), height // down, width // across, ANCHORS, 5) for across, down in CELLS]
    logits = [torch.tensor(random.normal(0, spread, shape), dtype=torch.float32) for shape in shapes]
    boxes = []
    for predicted, count in zip(decode_all(logits, anchors).numpy(), counts, strict=True):
        near = predicted[random.integers(len(predicted), size=count)]
        near += random.uniform(-0.33, 0.33, near.shape) * np.tile(near[:, 2:] - near[:, :2], 2)
        anywhere = np.sort(random.random((count, 2, 2)) * (width, height), 1).reshape(-1, 4)
        every = np.concatenate([near, anywhere]).astype(np.float32)
        boxes.append(every[(every[:, 2:] - every[:, :2]).min(1) > 0.01])
    return [grid.requires_grad_() for grid in logits], anchors, Truth.of(boxes)


@settings(max_examples=100)
@given(
    st.integers(0, 2**32),
    st.sampled_from([32, 64, 160]),
    st.sampled_from([32, 96]),
    st.sampled_from([0.0, 0.5, 2.0, 30.0]),
    st.lists(st.integers(0, 12), min_size=1, max_size=3),
)
def test_the_cheap_loss_and_its_gradients_equal_the_full_ones(seed, width, height, spread, counts):
    logits, anchors, truth = case(seed, width, height, spread, counts)
    cheap, full = (yolo_loss(logits, anchors, truth, way) for way in (ignored_in_blocks, ignored_in_full))
    assert torch.isfinite(full) and torch.equal(cheap, full)
    assert all(map(torch.equal, torch.autograd.grad(cheap, logits), torch.autograd.grad(full, logits)))


def test_those_cases_do_ignore_predictions_and_that_changes_the_loss():
    logits, anchors, truth = case(0, 160, 96, 0.5, [12])
    ignored = ignored_in_full(logits, anchors, truth)
    assert 20 < ignored.sum() < ignored.numel() / 2
    assert yolo_loss(logits, anchors, truth, lambda *_: torch.zeros_like(ignored)) > yolo_loss(logits, anchors, truth)


def test_anchors_are_fitted_to_each_scales_boxes():
    sizes = np.array([(6, 6), (30, 6), (90, 7), (20, 10), (60, 11), (200, 12), (40, 30), (120, 40), (400, 80)])
    drawn = np.repeat(sizes, 40, 0) * np.random.default_rng(0).uniform(0.97, 1.03, (360, 2))
    assert fit_anchors(np.hstack([0 * drawn, drawn])).reshape(-1, 2) == pytest.approx(sizes, rel=0.02)


def test_suppression_keeps_one_box_for_a_line_and_keeps_the_next_line():
    boxes = np.array([[2, 0, 102, 10], [0, 0, 100, 10], [10, 0, 30, 10], [0, 9, 100, 19]], float)
    kept, scores = suppress(boxes, np.array([0.9, 0.9, 0.8, 0.5]))
    assert kept.tolist() == [[1, 0, 101, 10], [0, 9, 100, 19]] and scores == pytest.approx([0.9, 0.5])


def test_a_true_box_is_found_only_once():
    true = np.array([[0, 0, 10, 10], [20, 0, 30, 10]], float)
    assert quality([(true[[0, 0, 0]], true), (true[:1], true[:0])]) == pytest.approx((1 / 4, 1 / 2, 1 / 3))
