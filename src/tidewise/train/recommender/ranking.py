"""From purchases to a bundle for the ranking service."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from tidewise._errors import InputError
from tidewise.contracts.bundle import ARRAYS, COARSE, CURVES, TOWERS, Manifest, drafting, model_file
from tidewise.recommend.funnel import Funnel, OnnxRanker
from tidewise.recommend.history import Array, Catalogue, History, Purchases
from tidewise.train.recommender.dssm import Dssm
from tidewise.train.recommender.rankers import SHAPES, Ranker, examples
from tidewise.train.recommender.settings import user_curves, with_settings

DEPTHS = (100, 200, 400, 800, 1600)
FINE = (25, 50, 100, 200, 400, 800)
MODELS = ("small", "large")
SHOWN = 10
LABEL_WEEKS = 6
JUDGING = 4  # the rankers do not learn from one user in so many, whose purchases judge the settings
EPOCHS, CATCH_UP_EPOCHS = 3, 1

Progress = Callable[[str, float], None]
"""Gets the stage under way and how much of it is done."""


def train_bundle(purchases: Purchases, catalogue: Catalogue, folder: Path, progress: Progress, seed: int = 0) -> None:
    """The rankers learn the last weeks from a funnel that has not seen them. The funnel then catches up."""
    last_week = int(purchases.weeks.max())
    labelled = purchases.weeks > last_week - LABEL_WEEKS
    if labelled.all():
        raise InputError(f"the purchases span {LABEL_WEEKS} weeks or fewer; training needs more")
    buyers = np.unique(purchases.users[labelled])
    if len(buyers) < 2:
        raise InputError(f"fewer than two users bought anything in the last {LABEL_WEEKS} weeks; training needs more")
    judging = np.isin(purchases.users, np.random.default_rng(seed).permutation(buyers)[::JUDGING])
    manifest = Manifest(depth=DEPTHS, fine=FINE, model=MODELS, shown=SHOWN, last_week=last_week)
    with drafting(folder) as draft:
        (draft / TOWERS).mkdir()
        towers, seen = Dssm(catalogue, draft / TOWERS, seed), purchases.where(~labelled)
        vectors = towers.learn(seen, EPOCHS, partial(progress, "Training retrieval"))
        progress("Training the rankers", 0)
        earlier = Funnel(*vectors, _history(seen, catalogue))
        data = examples(earlier, purchases.where(labelled & ~judging), len(catalogue.user_ids), DEPTHS[-1], seed)
        for name, shape in SHAPES.items():
            (draft / model_file(name)).write_bytes(Ranker(shape, data, seed).onnx())
        finding, unseen = partial(progress, "Finding the settings worth having"), purchases.where(labelled & judging)
        manifest = with_settings(manifest, earlier, _scorers(manifest, draft), unseen, finding)
        _catch_up(purchases, catalogue, towers, manifest, draft, progress)
        manifest.write(draft)


def refresh_bundle(purchases: Purchases, catalogue: Catalogue, trained: Path, folder: Path) -> None:
    """Bring a bundle up to date with more weeks of the same catalogue. Its rankers and its settings stay."""
    manifest = Manifest.load(trained).model_copy(update={"version": 2, "last_week": int(purchases.weeks.max())})
    with drafting(folder) as draft:
        shutil.copytree(trained, draft, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"*{CURVES}"))
        towers = Dssm(catalogue, draft / TOWERS, epochs=EPOCHS + CATCH_UP_EPOCHS)
        _catch_up(purchases, catalogue, towers, manifest, draft, lambda *_: None)
        manifest.write(draft)


def _history(purchases: Purchases, catalogue: Catalogue) -> History:
    return History.of(purchases, len(catalogue.user_ids), catalogue.kinds, catalogue.categories)


def _catch_up(
    purchases: Purchases,
    catalogue: Catalogue,
    towers: Dssm,
    manifest: Manifest,
    draft: Path,
    progress: Progress,
) -> None:
    """Write the parts that follow the latest purchases: retrieval, history and each user's curves."""
    catching_up = partial(progress, "Bringing retrieval up to date")
    user_vectors, item_vectors = towers.learn(purchases, CATCH_UP_EPOCHS, catching_up)
    funnel = Funnel(user_vectors, item_vectors, _history(purchases, catalogue))
    arrays: dict[str, Array] = {
        "user_ids": catalogue.user_ids.astype(np.int64),
        "item_ids": catalogue.item_ids.astype(np.int64),
        "user_vectors": user_vectors,
        "item_vectors": item_vectors,
    }
    (draft / ARRAYS).write_bytes(save({**arrays, **funnel.history.arrays}))
    working = partial(progress, "Working out each user's curves")
    curves = user_curves(manifest, funnel, _scorers(manifest, draft), catalogue.user_ids, working)
    (draft / CURVES).write_text(curves.model_dump_json())


def _scorers(manifest: Manifest, draft: Path) -> dict[str, OnnxRanker]:
    return {name: OnnxRanker(draft / model_file(name)) for name in (COARSE, *manifest.model)}
