"""What a study leaves: its best model in the folder itself, and a frontier's tiers as curves for a knob."""

import shutil
from functools import partial

from optuna.trial import FrozenTrial

from tidewise._errors import InputError
from tidewise.contracts.curves import Curve, CurvesFile
from tidewise.contracts.durable import replacing
from tidewise.contracts.model import CURVES, RESULTS, Bundle
from tidewise.contracts.output import Output
from tidewise.contracts.spec import Spec
from tidewise.train.export.output import writing
from tidewise.train.export.quality import MERITS, merit_of
from tidewise.train.tuning.search import Search

LEAST_GAIN = 0.001  # of AUC, recall, R² or NDCG; a dearer tier that adds less is within the noise


def publish(search: Search) -> list[FrozenTrial]:
    """Returns the tiers, cheapest first; without a frontier, the best trial alone."""
    out, tiers = search.job.out, list[FrozenTrial]()
    for each in search.kept():
        tiers += [each] if not tiers or each.values[0] >= tiers[-1].values[0] + LEAST_GAIN else []
    if not tiers:
        raise InputError(f"no trial in {out} gave a model; narrow the ranges with --vary")
    bundle = Bundle.load(best := search.folder(tiers[-1].number))
    spec = Spec.load(search.job.spec) if search.job.spec else None
    with search.locked(), writing(out, spec, search.given_spec):
        for file in bundle.files():
            with replacing(out / file.name) as draft:
                shutil.copyfile(best / file.name, draft)
        bundle.publish(out)
        if (results := Output(best).place_for(RESULTS)).exists():
            Output(out).write(RESULTS, partial(shutil.copyfile, results))
    if search.frontier:
        figures = tiers[-1].user_attrs["figures"]
        chance = figures.get("random_ndcg_at_10", MERITS[str(merit_of(figures))])
        lifts = [max(each.values[0] - chance, 1e-9) for each in tiers]
        overall = Curve(values=tuple(lift / lifts[-1] for lift in lifts), costs=tuple(each.values[1] for each in tiers))
        curves = CurvesFile(
            tiers=tuple(search.folder(each.number).name for each in tiers), by=(), overall=overall, groups={}
        )
        Output(out).write_text(CURVES, curves.model_dump_json(indent=1))
    return tiers
