"""A spec's labels as one loss, and as the scores that are served."""

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import LABEL_SCORES, SCORE
from tidewise.contracts.spec import Spec
from tidewise.contracts.target import Label, Targets
from tidewise.train.export.graphs import Graph
from tidewise.train.export.ndcg import queries_of
from tidewise.train.objectives.heads import head_of
from tidewise.train.objectives.lambdarank import lambdarank

UNNAMED = Label(column="", negative="0", positive="1")


class Objective:
    """A network's `outputs` are float32 of the shape (rows), or (rows, labels) if there are several."""

    def __init__(self, spec: Spec) -> None:
        labels = spec.labels or (UNNAMED,)
        self.heads, self.width = [head_of(label) for label in labels], len(labels)
        self._chains: list[list[int]] = []
        """For each label, its own place and those of the labels that it depends on."""
        for place, label in enumerate(labels):
            self._chains.append([place, *(self._chains[spec.place_of(label.given)] if label.given else ())])

    def __call__(self, outputs: Array, targets: Targets) -> tuple[float, Array]:
        """The weighted sum of the rows' losses, and its gradient for `outputs`."""
        if targets.queries is not None:
            return lambdarank(outputs, targets)
        losses, slopes = (self._several if self.width > 1 else self.heads[0].losses)(outputs, targets.labels)
        if targets.weights is not None:
            losses, slopes = losses * targets.weights, (slopes.T * targets.weights).T
        return float(losses.sum()), np.ascontiguousarray(slopes, np.float32)

    def scores(self, outputs: Array) -> Array:
        """Of the first label."""
        return self.heads[0].scores(outputs[:, 0] if self.width > 1 else outputs)

    def export(self, graph: Graph, outputs: str) -> bytes:
        """Finish a graph. With several labels it also gives LABEL_SCORES, in the order of `Spec.score_names`."""
        if self.width == 1:
            graph.output(SCORE, self.heads[0].export(graph, graph.reshaped(outputs)))
            return bytes(graph)
        columns = (graph("Gather", outputs, np.array([place]), axis=1) for place in range(self.width))
        own = [head.export(graph, column) for head, column in zip(self.heads, columns, strict=True)]
        whole, conditional = list[str](), list[str]()
        for place, *earlier in self._chains:
            whole.append(graph("Mul", own[place], whole[earlier[0]]) if earlier else own[place])
            conditional += [own[place]] if earlier else []
        graph.output(SCORE, graph.reshaped(whole[0]))
        graph.output(LABEL_SCORES, graph("Concat", *whole, *conditional, axis=1), len(whole) + len(conditional))
        return bytes(graph)

    def _several(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        losses, slopes = np.zeros(len(labels)), np.zeros(labels.shape)
        kept = np.where(labels[:, 0] > 0, self.heads[0].label.negative_rate, 1.0)
        for place, (head, chain) in enumerate(zip(self.heads, self._chains, strict=True)):
            shares, own = ~np.isnan(labels[:, place]) * 1.0, np.nan_to_num(labels[:, place])
            if 0 not in chain:  # its head cannot undo the sampling of the first label's negatives, so weights do
                shares *= kept
            if len(chain) > 1:
                own_losses, own_slopes = _chained(outputs[:, chain].astype(float), own)
            else:
                own_losses, own_slopes = head.losses(outputs[:, place], own)
            losses += shares * own_losses
            slopes[:, chain] += shares[:, None] * own_slopes.reshape(len(own), len(chain))
        return losses, slopes


def weight_of(targets: Targets) -> float:
    """What a summed loss is divided by to give a mean."""
    if targets.queries is not None:
        starts, weights = queries_of(targets)
        return float(weights[np.maximum.reduceat(targets.labels, starts[:-1]) > 0].sum()) if len(weights) else 0.0
    return len(targets.labels) if targets.weights is None else float(targets.weights.sum())


def _chained(logits: Array, labels: Array) -> tuple[Array, Array]:
    """The log loss of a product of chances, as in ESMM (Ma et al., 2018)."""
    logs = -np.logaddexp(0, -logits)
    total = np.minimum(logs.sum(1), -1e-12)
    losses = -labels * total - (1 - labels) * np.log(-np.expm1(total))
    return losses, ((1 - labels) * np.exp(total) / -np.expm1(total) - labels)[:, None] * -np.expm1(logs)
