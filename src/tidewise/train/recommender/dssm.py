"""The ranking service's retrieval model: `dssm`, trained like any other, on purchases that are in memory."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.model import INPUT
from tidewise.contracts.position import Position
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.blocks import RequestBlock
from tidewise.data.stream.parsing import Parser
from tidewise.features.pooling import Tokens
from tidewise.features.transform import Transform
from tidewise.recommend.history import Array, Catalogue, Matrix, Purchases
from tidewise.scoring.scorer import session
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import LocalStore
from tidewise.train.embedding.table import pieces
from tidewise.train.job import Job, Start, newest
from tidewise.train.learner import Batch
from tidewise.train.loading.loader import Step, batch_of
from tidewise.train.loop.precision import with_precision
from tidewise.train.loop.progress import Progress
from tidewise.train.loop.trainer import Trainer
from tidewise.train.recipes import settings_for
from tidewise.train.settings import settings_of

SPEC = Spec(
    features=(
        Feature(name="user", kind="id", tower="user"),
        *(Feature(name=name, kind="id", tower="item") for name in ("item", "kind", "category")),
    )
)
SCORED_ROWS = 8192  # at a time


class Dssm:
    """It keeps its checkpoints in `folder`, where it has made `epochs` passes so far."""

    def __init__(self, catalogue: Catalogue, folder: Path, seed: int = 0, epochs: int = 0) -> None:
        self._job = Job("dssm", folder, folder, holdout=0.0, settings={"seed": seed}, resume=True)
        self._epochs, users, items = epochs, np.arange(len(catalogue.user_ids)), np.arange(len(catalogue.item_ids))
        self._user_keys = _keys("user", users)
        self._item_keys = np.stack(
            list(map(_keys, SPEC.columns[1:], (items, catalogue.kinds, catalogue.categories))), 1
        )

    def learn(self, purchases: Purchases, epochs: int, on_progress: Callable[[float], None]) -> tuple[Matrix, Matrix]:
        """More passes. Returns users' and items' unit vectors; the users' have one more, their mean, for a stranger."""
        begun, group, start = self._epochs, Group(), self._start(len(purchases.users))

        def report(note: Any) -> None:
            if isinstance(note, Progress):
                on_progress((note.epoch - begun + note.done) / epochs)

        group.note, self._epochs = report, begun + epochs
        store = LocalStore(settings_of(start.checkpoint.settings).table())
        trainer = Trainer(self._job, start, group, store)
        for epoch in range(trainer.course.epochs, self._epochs):
            trainer.learn(self._steps(purchases, epoch, trainer.settings.batch, trainer.settings.seed))
            trainer.course.epochs += 1
        trainer.save(best=True)
        towers = session(trainer.learner.graph())

        def vectors(tower: str, users: Array, items: Array) -> Matrix:
            batches = (self._batch(users[piece], items[piece]) for piece in pieces(len(users), SCORED_ROWS))
            inputs = (trainer.fields(batch, store.peek(batch.keys)) for batch in batches)
            return np.concatenate([towers.run([tower], {INPUT: fields})[0] for fields in inputs])

        users, items = np.arange(len(self._user_keys)), np.arange(len(self._item_keys))
        known = vectors("user", users, np.zeros_like(users))
        stranger = known.mean(0, keepdims=True)
        return np.vstack([known, stranger / np.linalg.norm(stranger)]), vectors("item", np.zeros_like(items), items)

    def _start(self, rows: int) -> Start:
        settings = settings_for("dssm", rows, self._job.settings).model_dump()
        start = newest(self._job, lambda _: None) or Start(Checkpoint(model="dssm", settings=settings, spec=SPEC), None)
        return start._replace(checkpoint=with_precision(self._job, start.checkpoint, lambda _: None))

    def _steps(self, purchases: Purchases, epoch: int, size: int, seed: int) -> Iterator[Step]:
        order, position = np.random.default_rng([seed, epoch]).permutation(len(purchases.users)), Position(epoch=epoch)
        for piece in pieces(len(order), size):
            rows = order[piece]
            batch = self._batch(purchases.users[rows], purchases.items[rows])
            yield Step(batch, position, piece.stop / len(order), len(rows), piece.stop == len(order))

    def _batch(self, users: Array, items: Array) -> Batch:
        keys = np.column_stack([self._user_keys[users], self._item_keys[items]]).ravel()
        fields = np.tile(np.arange(SPEC.fields, dtype=np.int32), len(users))
        tokens = Tokens(SPEC.fields * np.arange(len(users) + 1), keys, fields, np.ones(len(keys), np.float32))
        return batch_of(tokens, np.ones(len(users), np.float32))


def _keys(name: str, values: Array) -> Array:
    """Those that the feature of this name would give a log's column."""
    spec, (different, places) = Spec(features=(Feature(name=name, kind="id"),)), np.unique(values, return_inverse=True)
    block = RequestBlock.of([{name: str(value)} for value in different.tolist()])
    keys: Array = Transform(spec)(Parser(spec)(block, np.arange(len(block)))).keys[places]
    return keys
