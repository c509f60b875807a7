"""The stages that narrow a catalogue to a slate. Training builds its examples and curves with them too."""

from collections.abc import Callable
from typing import NamedTuple

import faiss
import numpy as np

from tidewise.features.history import Array, History, Matrix

Scorer = Callable[[Matrix], Matrix]
"""Features to the revenue expected of showing each item."""


class Candidates(NamedTuple):
    items: Array
    cosines: Matrix

    def take(self, places: Array | slice) -> "Candidates":
        return Candidates(self.items[places], self.cosines[places])


class Funnel:
    def __init__(self, user_vectors: Matrix, item_vectors: Matrix, history: History) -> None:
        self.history, self._user_vectors = history, user_vectors
        self._index = faiss.IndexFlatIP(item_vectors.shape[1])  # of unit vectors, so it is the cosine
        self._index.add(item_vectors)

    def retrieve(self, user: int, depth: int) -> Candidates:
        """Nearest first."""
        cosines, items = self._index.search(
            self._user_vectors[user : user + 1], min(depth, self._index.ntotal)
        )
        return Candidates(items[0], cosines[0])


def best_first(scores: Matrix) -> Array:
    """Trees give many equal scores. Those keep their order, so a slate does not depend on the sort."""
    return np.argsort(-scores, kind="stable")
