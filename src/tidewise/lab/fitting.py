"""From decisions to a curves file and a log for `plan`."""

from pathlib import Path

import numpy as np

from tidewise.allocate.curves import Fit
from tidewise.allocate.problem import Floats
from tidewise.contracts.curves import Curve, Curves
from tidewise.contracts.durable import replacing
from tidewise.tables.decisions import Decisions
from tidewise.tables.plan_log import PlanLog, write_plan_log


def write_curves(decisions: Decisions, fit: Fit, path: Path) -> Path:
    """Returns the log, which lies beside the curves and gives each request its group's curve."""
    groups = zip(decisions.groups, fit.values, fit.costs, strict=True)
    curves = Curves(
        tiers=tuple(decisions.tiers),
        by=decisions.by,
        overall=_curve(fit.overall_values, fit.overall_costs),
        groups={key: _curve(values, costs) for key, values, costs in groups if key},
    )
    _, firsts = np.unique(decisions.evidence.requests, return_index=True)
    of_request = decisions.evidence.groups[firsts]
    log = plan_log_beside(path)
    with replacing(path) as draft:
        draft.write_text(curves.model_dump_json(), encoding="utf-8")
        write_plan_log(log, PlanLog(decisions.tiers, fit.values[of_request], fit.costs[of_request]))
    return log


def plan_log_beside(curves: Path) -> Path:
    return curves.parent / f"{curves.stem}.log.parquet"


def _curve(values: Floats, costs: Floats) -> Curve:
    return Curve(
        values=tuple(float(f"{each:.6g}") for each in values),
        costs=tuple(float(f"{each:.6g}") for each in costs),
    )
