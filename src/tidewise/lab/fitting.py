"""From decisions to a curves file and a log for `plan`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.calibration import below_cheaper
from tidewise.allocate.curves import Fit
from tidewise.allocate.problem import Floats
from tidewise.contracts.curves import Curve, CurvesFile
from tidewise.contracts.durable import replacing
from tidewise.curves.learning import Learned
from tidewise.data.inputs.decisions import Decisions
from tidewise.data.inputs.plan_log import PlanLog, write_plan_log


def curves_file(tiers: Sequence[str], fit: Fit, learned: Learned | None, **more: Any) -> CurvesFile:
    model = learned.model if learned else None
    fields = {"by": (), "groups": {}, **more, "overall": _curve(fit.overall_values, fit.overall_costs)}
    return CurvesFile(version=2 if model else 1, tiers=tuple(tiers), model=model, **fields)


def write_curves(decisions: Decisions, fit: Fit, learned: Learned | None, path: Path) -> Path:
    """Returns the log, which lies beside the curves and gives each request its own or its group's curve."""
    unearned = decisions.unearned
    fit = replace(
        fit, values=below_cheaper(fit.values, unearned), overall_values=below_cheaper(fit.overall_values, unearned)
    )
    if learned and learned.model:
        model = learned.model.model_copy(update={"unearned": unearned})
        learned = replace(learned, model=model, values=below_cheaper(learned.values, unearned))
    parts = zip(decisions.groups, fit.values, fit.costs, strict=True)
    groups = {key: _curve(values, costs) for key, values, costs in parts if key}
    curves = curves_file(decisions.tiers, fit, learned, by=decisions.by, groups=groups)
    _, firsts = np.unique(decisions.evidence.requests, return_index=True)
    of_request = decisions.evidence.groups[firsts]
    own = (
        (learned.values, learned.costs)
        if learned and learned.model
        else (fit.values[of_request], fit.costs[of_request])
    )
    log = plan_log_beside(path)
    with replacing(path) as draft:
        draft.write_text(curves.model_dump_json(), encoding="utf-8")
        write_plan_log(log, PlanLog(decisions.tiers, *own))
    return log


def check_out(path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        try:
            CurvesFile.load(path)
        except InputError as error:
            raise InputError(f"{path} is not a curves file, and would be lost; name another file") from error


def plan_log_beside(curves: Path) -> Path:
    return curves.parent / f"{curves.stem}.log.parquet"


def _curve(values: Floats, costs: Floats) -> Curve:
    return Curve(
        values=tuple(float(f"{each:.6g}") for each in values),
        costs=tuple(float(f"{each:.6g}") for each in costs),
    )
