"""From purchases to a bundle for the ranking service."""

import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from tidewise._errors import InputError
from tidewise.contracts.bundle import ARRAYS, COARSE, TOWERS, Manifest, Tiers, curves_file, model_file, writing_bundle
from tidewise.contracts.curves import Curve, CurvesFile, Feature
from tidewise.recommend.funnel import Funnel, OnnxRanker, Scorer
from tidewise.recommend.history import Array, Catalogue, History, Purchases
from tidewise.train.recommender.dssm import Dssm
from tidewise.train.recommender.expected import expected_revenue
from tidewise.train.recommender.rankers import SHAPES, Ranker, examples

DEPTHS = (100, 200, 400, 800, 1600)
FINE = (25, 50, 100, 200, 400, 800)
MODELS = ("small", "large")
SHOWN = 10
LABEL_WEEKS = 6
EPOCHS, CATCH_UP_EPOCHS = 3, 1

Progress = Callable[[str, float], None]
"""Gets the stage under way and how much of it is done."""


def train_bundle(purchases: Purchases, catalogue: Catalogue, folder: Path, progress: Progress, seed: int = 0) -> None:
    """The rankers learn the last weeks from a funnel that has not seen them. The funnel then catches up."""
    last_week = int(purchases.weeks.max())
    labelled = purchases.weeks > last_week - LABEL_WEEKS
    if labelled.all():
        raise InputError(f"the purchases span {LABEL_WEEKS} weeks or fewer; training needs more")
    manifest = Manifest(depth=DEPTHS, fine=FINE, model=MODELS, shown=SHOWN, last_week=last_week)
    with writing_bundle(folder, manifest) as draft:
        (draft / TOWERS).mkdir()
        towers, seen = Dssm(catalogue, draft / TOWERS, seed), purchases.where(~labelled)
        vectors = towers.learn(seen, EPOCHS, partial(progress, "Training retrieval"))
        progress("Training the rankers", 0)
        earlier = Funnel(*vectors, _history(seen, catalogue))
        data = examples(earlier, purchases.where(labelled), len(catalogue.user_ids), DEPTHS[-1], seed)
        rankers = {name: Ranker(shape, data, seed) for name, shape in SHAPES.items()}
        for name, ranker in rankers.items():
            (draft / model_file(name)).write_bytes(ranker.onnx())
        _catch_up(purchases, catalogue, towers, rankers, manifest, draft, progress)


def refresh_bundle(purchases: Purchases, catalogue: Catalogue, trained: Path, folder: Path) -> None:
    """Bring a bundle from `train_bundle` up to date with more weeks of the same catalogue. Its rankers stay."""
    manifest = Manifest.load(trained).model_copy(update={"last_week": int(purchases.weeks.max())})
    with writing_bundle(folder, manifest) as draft:
        shutil.copytree(trained, draft, dirs_exist_ok=True)
        towers = Dssm(catalogue, draft / TOWERS, epochs=EPOCHS + CATCH_UP_EPOCHS)
        rankers = {name: OnnxRanker(draft / model_file(name)) for name in (COARSE, *manifest.model)}
        _catch_up(purchases, catalogue, towers, rankers, manifest, draft, lambda *_: None)


def _history(purchases: Purchases, catalogue: Catalogue) -> History:
    return History.of(purchases, len(catalogue.user_ids), catalogue.kinds, catalogue.categories)


def _catch_up(
    purchases: Purchases,
    catalogue: Catalogue,
    towers: Dssm,
    rankers: Mapping[str, Scorer],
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

    # Each knob's curve is taken with the others at their top.
    ladder = [manifest.top._replace(**{knob: tier}) for knob in Tiers._fields for tier in getattr(manifest, knob)]
    expected = np.empty((len(user_vectors), len(ladder)))
    for user in range(len(expected)):
        expected[user] = expected_revenue(funnel, rankers, manifest, user, ladder)
        progress("Working out each user's curves", user / len(expected))
    at = 0
    for knob in Tiers._fields:
        tiers = getattr(manifest, knob)
        curves = _curves(tiers, expected[:, at : at + len(tiers)], catalogue.user_ids)
        (draft / curves_file(knob)).write_text(curves.model_dump_json())
        at += len(tiers)


def _curves(tiers: tuple[object, ...], expected: Array, user_ids: Array) -> CurvesFile:
    """The last row of `expected` is a stranger's. Costs are left to the agent, which measures them."""
    expected = np.maximum.accumulate(expected, axis=1)  # more candidates can only help, whatever the shortlists did
    *known, stranger = (Curve(values=tuple(row.round(6)), costs=(0.0,) * len(tiers)) for row in expected)
    groups = dict(zip(map(str, user_ids), known, strict=True))
    return CurvesFile(tiers=tuple(map(str, tiers)), by=(Feature(name="user"),), overall=stranger, groups=groups)
