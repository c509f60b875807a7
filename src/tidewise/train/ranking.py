"""From purchases to a bundle for the ranking service."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save

from tidewise._errors import InputError
from tidewise.contracts.bundle import ARRAYS, Manifest, Tiers, curves_file, model_file, writing_bundle
from tidewise.contracts.curves import Curve, Curves, Feature
from tidewise.features.funnel import Funnel
from tidewise.features.history import Array, Catalogue, History, Purchases
from tidewise.train.dssm import Dssm
from tidewise.train.expected import expected_revenue
from tidewise.train.rankers import SHAPES, Ranker, examples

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
    users = len(catalogue.user_ids)

    def history_of(seen: Purchases) -> History:
        return History.of(seen, users, catalogue.kinds, catalogue.categories)

    with TemporaryDirectory() as scratch:
        towers, seen = Dssm(catalogue, Path(scratch), seed), purchases.where(~labelled)
        earlier = Funnel(*towers.learn(seen, EPOCHS, partial(progress, "Training retrieval")), history_of(seen))
        catching_up = partial(progress, "Bringing retrieval up to date")
        user_vectors, item_vectors = towers.learn(purchases, CATCH_UP_EPOCHS, catching_up)
    progress("Training the rankers", 0)
    data = examples(earlier, purchases.where(labelled), users, DEPTHS[-1], seed)
    rankers = {name: Ranker(shape, data, seed) for name, shape in SHAPES.items()}
    funnel = Funnel(user_vectors, item_vectors, history_of(purchases))

    # Each knob's curve is taken with the others at their top.
    ladder = [manifest.top._replace(**{knob: tier}) for knob in Tiers._fields for tier in getattr(manifest, knob)]
    expected = np.empty((users + 1, len(ladder)))
    for user in range(users + 1):
        expected[user] = expected_revenue(funnel, rankers, manifest, user, ladder)
        progress("Working out each user's curves", user / users)

    with writing_bundle(folder, manifest) as draft:
        arrays: dict[str, Array] = {
            "user_ids": catalogue.user_ids.astype(np.int64),
            "item_ids": catalogue.item_ids.astype(np.int64),
            "user_vectors": user_vectors,
            "item_vectors": item_vectors,
        }
        (draft / ARRAYS).write_bytes(save({**arrays, **funnel.history.arrays}))
        for name, ranker in rankers.items():
            (draft / model_file(name)).write_bytes(ranker.onnx())
        at = 0
        for knob in Tiers._fields:
            tiers = getattr(manifest, knob)
            curves = _curves(tiers, expected[:, at : at + len(tiers)], catalogue.user_ids)
            (draft / curves_file(knob)).write_text(curves.model_dump_json())
            at += len(tiers)


def _curves(tiers: tuple[object, ...], expected: Array, user_ids: Array) -> Curves:
    """The last row of `expected` is a stranger's. Costs are left to the agent, which measures them."""
    expected = np.maximum.accumulate(expected, axis=1)  # more candidates can only help, whatever the shortlists did
    *known, stranger = (Curve(values=tuple(row.round(6)), costs=(0.0,) * len(tiers)) for row in expected)
    groups = dict(zip(map(str, user_ids), known, strict=True))
    return Curves(tiers=tuple(map(str, tiers)), by=(Feature(name="user"),), overall=stranger, groups=groups)
