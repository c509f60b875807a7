"""A label's kind as one of LightGBM's objectives."""

from typing import Any

import numpy as np

from tidewise.contracts.spec import Spec
from tidewise.contracts.target import Targets
from tidewise.train.export.graphs import Graph
from tidewise.train.export.ndcg import JUDGED_AT, queries_of
from tidewise.train.objectives.heads import times_log
from tidewise.train.objectives.objective import Objective

OPTIONS: dict[str, dict[str, Any]] = {
    "classes": {"objective": "binary"},
    "rate": {"objective": "cross_entropy", "metric": "kullback_leibler"},
    "number": {"objective": "regression"},
    "amount": {"objective": "poisson", "poisson_max_delta_step": 0.3, "max_delta_step": 3.0},
    "rank": {"objective": "lambdarank", "metric": "ndcg", "eval_at": [JUDGED_AT]},
}


class TreeObjective:
    """Labels are scaled, so that `l2` and LightGBM's own limits do not depend on their unit."""

    def __init__(self, spec: Spec, taught: bool, held: Targets | None) -> None:
        self._label, self._objective = spec.labels[0], Objective(spec)
        soft = taught and self._label.kind == "classes"
        self.options = {"objective": "cross_entropy"} if soft else OPTIONS[self._label.kind]
        self._least = 0.0
        """LightGBM's metric on the `held` rows, for a model that makes no error."""
        if held and self._label.kind == "amount":
            shares = held.labels.astype(float) / self._label.center
            self._least = float(np.average(shares - times_log(shares), weights=held.weights))

    def fields(self, targets: Targets) -> dict[str, Any]:
        """The arguments of a `Dataset`, besides its matrix."""
        label, (labels, weights, queries) = self._label, targets
        if queries is not None:
            starts, shares = queries_of(targets)
            sizes = np.diff(starts)
            return {"label": labels, "group": sizes, "weight": None if weights is None else shares.repeat(sizes)}
        center, scale = {"number": (label.center, label.scale), "amount": (0, label.center)}.get(label.kind, (0, 1))
        return {"label": (labels - center) / scale, "weight": weights}

    def loss(self, metric: float) -> float:
        """From LightGBM's metric, one that is positive and lower for a better model."""
        return 1 - metric if self._label.kind == "rank" else metric - self._least

    def export(self, graph: Graph, total: str) -> bytes:
        """`total` is the sum of the trees."""
        head = self._objective.heads[0]
        if self._label.kind in ("rate", "amount"):  # the trees give the logit or the logarithm itself
            total = graph.affine(total, 1 / head.step, -head.offset / head.step)
        return self._objective.export(graph, total)
