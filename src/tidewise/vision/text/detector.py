"""A trained detector, on ONNX Runtime."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.contracts.images import TextModel
from tidewise.vision.pictures import as_shown, fitted
from tidewise.vision.running import Graph, checked_side
from tidewise.vision.text.boxes import CELLS, suppress

MAX_CANDIDATES = 6000
TALL, SMALLER = 44, 2.5  # pixels; and by how much the second look is smaller
LEAST_SCORE = 0.05  # boxes above it vote on where a line is


class Detector:
    """Finds lines of text, with the model in `folder`. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._model = TextModel.load(Path(folder))
        self._graph = Graph(self._model.graph.checked(Path(folder)), "boxes", "scores")

    def find(self, picture: Image.Image, side: int | None = None) -> tuple[Array, Array]:
        """Boxes (n, 4) as x0, y0, x1, y1 in the upright picture's pixels, and scores (n,), surest first.

        The picture is scaled so that its longer side is `side`: by default, that of training."""
        model = self._model
        boxes, scores = lines_in(as_shown(picture), self._graph, checked_side(side or model.side), model.two_sizes)
        return boxes[scores >= model.threshold], scores[scores >= model.threshold]


def lines_in(
    picture: Image.Image, predict: Callable[[Array], Sequence[Array]], side: int, two_sizes: bool
) -> tuple[Array, Array]:
    """One box for each line. With `two_sizes`, tall text is left to a second look at a smaller picture: a narrow
    network places it far better there."""
    looks = [(side, 0, TALL), (side / SMALLER, 0.7 * TALL / SMALLER, np.inf)] if two_sizes else [(side, 0, np.inf)]
    found = []
    for longer, lowest, tallest in looks:
        scaled = picture.resize(fitted(picture.size, longer), Image.Resampling.BICUBIC, reducing_gap=3)
        padding = (0, -scaled.height % max(CELLS[-1])), (0, -scaled.width % max(CELLS[-1])), (0, 0)
        boxes, scores = predict(np.pad(np.asarray(scaled), padding, "edge"))
        likely = np.flatnonzero(scores >= LEAST_SCORE)
        likely = likely[np.argsort(-scores[likely], kind="stable")[:MAX_CANDIDATES]]
        boxes = boxes[likely].clip(0, scaled.size * 2)
        widths, heights = (boxes[:, 2:] - boxes[:, :2]).T
        kept = (widths >= 1) & (heights >= max(lowest, 1)) & (heights <= tallest)
        found.append((boxes[kept] * np.tile(np.divide(picture.size, scaled.size), 2), scores[likely][kept]))
    boxes, scores = map(np.concatenate, zip(*found, strict=True))
    return suppress(boxes, scores)
