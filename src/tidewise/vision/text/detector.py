"""A trained detector, on ONNX Runtime."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

from tidewise.contracts.arrays import Array
from tidewise.contracts.images import TextModel
from tidewise.vision.pictures import as_shown, fitted
from tidewise.vision.running import Graph, checked_side
from tidewise.vision.text.boxes import CELLS, suppress

MAX_CANDIDATES = 6000
LEAST_SCORE = 0.05  # boxes above it vote on where a line is


class Detector:
    """Finds lines of text, with the model in `folder`. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._model = TextModel.load(Path(folder))
        self._graph = Graph(self._model.graph.checked(Path(folder)), "boxes", "scores")

    def find(self, picture: Image.Image, side: int | None = None) -> tuple[Array, Array]:
        """Boxes (n, 4) as x0, y0, x1, y1 in the upright picture's pixels, and scores (n,), surest first.

        The picture is scaled so that its longer side is `side`: by default, that of training."""
        picture = as_shown(picture)
        scaled = picture.resize(fitted(picture.size, checked_side(side or self._model.side)), Image.Resampling.BICUBIC)
        boxes, scores = self._graph(padded(scaled))
        boxes, scores = lines_of(boxes, scores, scaled.size)
        sure = scores >= self._model.threshold
        return boxes[sure] * np.tile(np.divide(picture.size, scaled.size), 2), scores[sure]


def padded(picture: Image.Image) -> Array:
    step = max(CELLS[-1])
    return np.pad(np.asarray(picture), ((0, -picture.height % step), (0, -picture.width % step), (0, 0)), "edge")


def lines_of(boxes: Array, scores: Array, size: tuple[int, int]) -> tuple[Array, Array]:
    """From every prediction to one box for each line, within a picture of that size."""
    likely = np.flatnonzero(scores >= LEAST_SCORE)
    likely = likely[np.argsort(-scores[likely], kind="stable")[:MAX_CANDIDATES]]
    boxes = boxes[likely].clip(0, size * 2)
    seen = (boxes[:, 2:] - boxes[:, :2]).min(1) >= 1
    return suppress(boxes[seen], scores[likely][seen])
