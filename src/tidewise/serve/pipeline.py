"""A bundle, loaded: retrieval, coarse ranking and fine ranking."""

from pathlib import Path

import faiss
import onnxruntime
from safetensors.numpy import load_file

from tidewise.contracts.bundle import ARRAYS, COARSE, Manifest, Tiers, model_file
from tidewise.features.funnel import Candidates, Funnel, best_first
from tidewise.features.history import History, Matrix


class Model:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def __call__(self, features: Matrix) -> Matrix:
        scores: Matrix = self._session.run(None, {"features": features})[0]
        return scores.ravel()


class Pipeline:
    """Single-threaded: under load, a core does more for another request than for this one's latency."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, Manifest.load(folder)
        arrays = load_file(folder / ARRAYS)
        faiss.omp_set_num_threads(1)
        self.funnel = Funnel(arrays["user_vectors"], arrays["item_vectors"], History(arrays))
        self.models = {name: Model(folder / model_file(name)) for name in (COARSE, *self.manifest.model)}
        self._item_ids = arrays["item_ids"]
        self._rows = {user_id: row for row, user_id in enumerate(arrays["user_ids"].tolist())}

    def row_of(self, user_id: int) -> int:
        return self._rows.get(user_id, len(self._rows))

    def retrieve(self, user: int, depth: int) -> Candidates:
        """The nearest items, in the coarse model's order."""
        candidates = self.funnel.retrieve(user, depth)
        return candidates.take(best_first(self.models[COARSE](self.funnel.history.coarse(*candidates))))

    def slate(self, user: int, candidates: Candidates, model: str) -> list[int]:
        scores = self.models[model](self.funnel.history.fine(user, *candidates))
        item_ids: list[int] = self._item_ids[candidates.items[best_first(scores)[: self.manifest.shown]]].tolist()
        return item_ids

    def rank(self, user_id: int, tiers: Tiers) -> list[int]:
        user = self.row_of(user_id)
        return self.slate(user, self.retrieve(user, tiers.depth).take(slice(tiers.fine)), tiers.model)
