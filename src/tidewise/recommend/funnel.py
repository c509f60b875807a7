"""The stages that narrow a catalogue to a slate. Training builds its examples and curves with them too."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np

from tidewise.contracts.bundle import Tiers
from tidewise.recommend.history import Array, History, Matrix
from tidewise.scoring.scorer import session

QUANTISED_FROM = 5000  # items

Scorer = Callable[[Matrix], Matrix]
"""Features to the revenue expected of showing each item."""


class OnnxRanker:
    def __init__(self, path: Path) -> None:
        self._session = session(path.read_bytes())

    def __call__(self, features: Matrix) -> Matrix:
        scores: Matrix = self._session.run(None, {"features": features})[0]
        return scores.ravel()


class Candidates(NamedTuple):
    items: Array
    cosines: Matrix

    def take(self, places: Array | slice) -> "Candidates":
        return Candidates(self.items[places], self.cosines[places])


class Funnel:
    def __init__(self, user_vectors: Matrix, item_vectors: Matrix, history: History) -> None:
        self.history, self._user_vectors = history, user_vectors
        self._item_vectors = item_vectors
        self.items, width = item_vectors.shape
        # Four bits a dimension keep the scan inside the core's cache, which more than halves its time.
        kind = f"PQ{width}x4fs" if self.items >= QUANTISED_FROM else "Flat"
        self._index = faiss.index_factory(width, kind, faiss.METRIC_INNER_PRODUCT)  # unit vectors: the cosine
        self._index.train(item_vectors)
        self._index.add(item_vectors)

    def retrieve(self, user: int, depth: int) -> Candidates:
        """Nearest first by the index, with their exact cosines."""
        query = self._user_vectors[user]
        items = self._index.search(query[None], min(depth, self.items))[1][0]
        return Candidates(items, np.vecdot(self._item_vectors.take(items, axis=0), query))

    def shortlist(self, user: int, tiers: Tiers, coarse: Scorer) -> Candidates:
        """What the fine model is to score, in the coarse one's order."""
        candidates = self.retrieve(user, tiers.depth)
        return candidates.take(best_first(coarse(self.history.coarse(*candidates)))[: tiers.fine])


def best_first(scores: Matrix) -> Array:
    """Trees give many equal scores. Those keep their order, so a slate does not depend on the sort."""
    return np.argsort(-scores, kind="stable")
