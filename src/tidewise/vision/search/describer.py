"""A trained descriptor, on ONNX Runtime, and search by it."""

import os
from collections.abc import Sequence
from pathlib import Path

import faiss
import numpy as np
from PIL import Image

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.images import SearchModel
from tidewise.vision.local import squared
from tidewise.vision.pictures import Warn, as_shown, open_picture
from tidewise.vision.running import Graph, checked_side, each_readable

DESCRIPTORS = "descriptors"


class Describer:
    """Turns pictures into unit vectors, with the model in `folder`. Threads may share one."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._model = SearchModel.load(Path(folder))
        self._graph = Graph(self._model.graph.checked(Path(folder)), DESCRIPTORS)

    def describe(self, picture: Image.Image, side: int | None = None, dim: int | None = None) -> Array:
        """float32 (dim,). Pictures of one product have a high inner product.

        The picture is scaled to `side` by `side`: by default, as in training. A smaller `dim` gives the leading part
        of the whole descriptor, at unit length."""
        if dim is not None and not 1 <= dim <= self._model.dim:
            raise InputError(f"dim is {dim}; expected 1 to {self._model.dim}")
        leading = self._graph(squared(as_shown(picture), checked_side(side or self._model.side)))[0][:dim]
        unit: Array = leading / max(np.linalg.norm(leading), np.float32(1e-12))
        return unit


def nearest(
    model: Path, queries: Sequence[Path], pictures: Sequence[Path], count: int, warn: Warn
) -> list[list[tuple[Path, float]]]:
    """For each query, the closest pictures and their cosines."""
    describer, side = Describer(model), SearchModel.load(model).side

    def describe(path: Path) -> Array:
        return describer.describe(open_picture(path, 2 * side))

    wanted = np.stack([describe(path) for path in queries])
    index, read = faiss.IndexFlatIP(wanted.shape[1]), []
    for path, descriptor in each_readable(describe, pictures, warn):
        index.add(descriptor[None])
        read.append(path)
    if not read:
        return [[] for _ in queries]
    cosines, rows = index.search(wanted, min(count, len(read)))
    return [
        [(read[row], float(cosine)) for row, cosine in zip(*each, strict=True)]
        for each in zip(rows, cosines, strict=True)
    ]
