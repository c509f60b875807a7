"""The ranking service's retrieval model: `dssm`, trained like any other on a log of users and items."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tidewise.contracts.previous import PREVIOUS
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Parser
from tidewise.recommend.history import Array, Catalogue, Matrix, Purchases
from tidewise.scoring.scorer import Scorer
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.loop.trainer import Progress
from tidewise.train.runners.fitting import fit

SPEC = Spec(
    features=(
        Feature(name="user", kind="id", tower="user"),
        *(Feature(name=name, kind="id", tower="item") for name in ("item", "kind", "category")),
    )
)


class Dssm:
    """It keeps its log and its checkpoints in `folder`, where it has made `epochs` passes so far."""

    def __init__(self, catalogue: Catalogue, folder: Path, seed: int = 0, epochs: int = 0) -> None:
        self._catalogue, self._folder, self._seed, self._epochs = catalogue, folder, seed, epochs

    def learn(self, purchases: Purchases, epochs: int, on_progress: Callable[[float], None]) -> tuple[Matrix, Matrix]:
        """More passes. Returns users' and items' unit vectors; the users' have one more, their mean, for a stranger."""
        folder, begun, launcher = self._folder, self._epochs, Group()
        order = np.random.default_rng(self._seed).permutation(len(purchases.users))
        log = self._write(purchases.users[order], purchases.items[order])
        (folder / "spec.json").write_text(SPEC.text())

        def report(note: Any) -> None:
            if isinstance(note, Progress):
                on_progress((note.epoch - begun + note.done) / epochs)

        launcher.note, self._epochs = report, begun + epochs
        options: dict[str, Any] = {"holdout": 0.0, "epochs": self._epochs, "settings": {"seed": self._seed}}
        outcome = fit(Job("dssm", log, folder, spec=folder / "spec.json", resume=True, **options), launcher)
        assert outcome is not None
        scorer = Scorer(folder, outcome.bundle)
        users, items = np.arange(len(self._catalogue.user_ids)), np.arange(len(self._catalogue.item_ids))
        vectors = self._vectors(scorer, "user", users, np.zeros_like(users))
        stranger = vectors.mean(0, keepdims=True)
        item_vectors = self._vectors(scorer, "item", np.zeros_like(items), items)
        log.unlink()
        shutil.rmtree(folder / PREVIOUS, ignore_errors=True)  # the folder is a draft, and this run a step of one
        return np.vstack([vectors, stranger / np.linalg.norm(stranger)]), item_vectors

    def _vectors(self, scorer: Scorer, tower: str, users: Array, items: Array) -> Matrix:
        blocks, parser = Log(self._write(users, items), SPEC.columns).blocks(), Parser(SPEC)
        return np.concatenate([scorer(scorer.transform(parser(each, np.arange(len(each)))), tower) for each in blocks])

    def _write(self, users: Array, items: Array) -> Path:
        columns = users, items, self._catalogue.kinds[items], self._catalogue.categories[items]
        parquet.write_table(pa.table(list(columns), SPEC.columns), self._folder / "log.parquet")
        return self._folder / "log.parquet"
