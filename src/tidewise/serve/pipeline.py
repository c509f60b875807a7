"""A bundle, loaded: retrieval, coarse ranking and fine ranking."""

from pathlib import Path

import faiss
from safetensors.numpy import load_file

from tidewise._errors import InputError
from tidewise.contracts.bundle import ARRAYS, COARSE, Manifest, Tiers, model_file
from tidewise.contracts.duplicates import ItemGroups
from tidewise.recommend.funnel import Funnel, OnnxRanker, best_first
from tidewise.recommend.history import History


class Pipeline:
    """Single-threaded: under load, a core does more for another request than for this one's latency."""

    def __init__(
        self,
        folder: Path,
        earlier: "Pipeline | None" = None,
        duplicates: ItemGroups | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        """Rankers that `earlier` has too are taken from it, since loading one holds up every thread."""
        self.folder, self.manifest = folder, manifest or Manifest.load(folder)
        arrays = load_file(folder / ARRAYS)
        faiss.omp_set_num_threads(1)
        self.funnel = Funnel(arrays["user_vectors"], arrays["item_vectors"], History(arrays))
        self.models: dict[str, OnnxRanker] = {}
        for name in (COARSE, *self.manifest.model):
            file = model_file(name)
            if earlier and earlier.manifest.files.get(file) == self.manifest.files[file]:
                self.models[name] = earlier.models[name]
            else:
                self.models[name] = OnnxRanker(folder / file)
        self.item_ids, self._duplicates = arrays["item_ids"], duplicates
        if (
            duplicates
            and duplicates.pictures
            and not earlier
            and duplicates.of.keys().isdisjoint(self.item_ids.tolist())
        ):
            raise InputError(
                f"no picture in {duplicates.path} is named by an item's ID, such as {self.item_ids[0]}.jpg"
            )
        self._rows = {user_id: row for row, user_id in enumerate(arrays["user_ids"].tolist())}

    def __str__(self) -> str:
        return f"the recommender of week {self.manifest.last_week}"

    def row_of(self, user_id: int) -> int:
        return self._rows.get(user_id, len(self._rows))

    def rank(self, user_id: int, tiers: Tiers) -> list[int]:
        user, shown = self.row_of(user_id), self.manifest.shown
        candidates = self.funnel.shortlist(user, tiers, self.models[COARSE])
        order = best_first(self.models[tiers.model](self.funnel.history.fine(user, *candidates)))
        item_ids: list[int] = self.item_ids[candidates.items[order if self._duplicates else order[:shown]]].tolist()
        return self._duplicates.distinct(item_ids, shown) if self._duplicates else item_ids
