"""From one output of a network to one label's score, and to a loss for each row.

Each kind has its canonical link, so its gradient is the error itself and a model that has converged is calibrated.
For the three kinds of number, an output of 0 is the label's mean, and errors count in standard deviations.
"""

import math

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.target import Label
from tidewise.train.export.graphs import Graph

MAX_LOG = 20.0  # of an amount over its mean, so that a wild output cannot overflow
MAX_RATE_STEP, MAX_AMOUNT_STEP = 2.0, 1.0  # a rare rate or a heavy tail would otherwise make the link too steep


class Head:
    """Two classes, with the log loss. The score undoes the sampling of negatives (He et al., 2014)."""

    def __init__(self, label: Label) -> None:
        self.label, self.offset, self.step = label, math.log(label.negative_rate), 1.0

    def losses(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        """Each row's, and its gradient."""
        return log_losses(outputs, labels), sigmoid(outputs) - labels

    def scores(self, outputs: Array) -> Array:
        return sigmoid(self._linear(outputs))

    def export(self, graph: Graph, outputs: str) -> str:
        return graph("Sigmoid", graph.affine(outputs, self.step, self.offset))

    def _linear(self, outputs: Array) -> Array:
        return outputs * self.step + self.offset


class Rate(Head):
    """From 0 to 1, with the cross-entropy."""

    def __init__(self, label: Label) -> None:
        mean = label.center
        self.label, self.offset = label, math.log(mean / (1 - mean))
        self.step = min(label.scale / (mean * (1 - mean)), MAX_RATE_STEP)

    def losses(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        logits, wide = self._linear(outputs.astype(float)), labels.astype(float)
        least = -(times_log(wide) + times_log(1 - wide))
        scale = self.label.scale
        return (log_losses(logits, wide) - least) / (scale * self.step), (sigmoid(logits) - wide) / scale


class Amount(Head):
    """From 0 up, with Poisson's deviance and a logarithmic link, so that effects multiply."""

    def __init__(self, label: Label) -> None:
        self.label, self.offset, self.step = label, 0.0, min(label.scale / label.center, MAX_AMOUNT_STEP)

    def losses(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        logs, shares = self._logs(outputs.astype(float)), labels.astype(float) / self.label.center
        errors, spread = np.exp(logs) - shares, self.label.scale / self.label.center
        return (errors - shares * logs + times_log(shares)) / (spread * self.step), errors / spread

    def scores(self, outputs: Array) -> Array:
        scores: Array = self.label.center * np.exp(self._logs(outputs))
        return scores

    def export(self, graph: Graph, outputs: str) -> str:
        logs = graph("Min", graph.affine(outputs, self.step), np.array(MAX_LOG, np.float32))
        return graph.affine(graph("Exp", logs), self.label.center)

    def _logs(self, outputs: Array) -> Array:
        logs: Array = np.minimum(self._linear(outputs), MAX_LOG)
        return logs


class Number(Head):
    """Any number, with half the squared error. A ranking's score is the output as it stands."""

    def __init__(self, label: Label) -> None:
        self.label, self.offset, self.step = label, label.center, label.scale

    def losses(self, outputs: Array, labels: Array) -> tuple[Array, Array]:
        errors = outputs - (labels - self.offset) / self.step
        return errors * errors / 2, errors

    def scores(self, outputs: Array) -> Array:
        return self._linear(outputs).clip(*self.label.bounds) if self.label.bounds else self._linear(outputs)

    def export(self, graph: Graph, outputs: str) -> str:
        scores = graph.affine(outputs, self.step, self.offset)
        bounds = [np.array(each, np.float32) for each in self.label.bounds or ()]
        return graph("Clip", scores, *bounds) if bounds else scores


def head_of(label: Label) -> Head:
    return {"classes": Head, "rate": Rate, "amount": Amount, "number": Number, "rank": Number}[label.kind](label)


def sigmoid(logits: Array) -> Array:
    small = np.exp(-np.abs(logits))  # so that a tiny chance keeps its digits
    chances: Array = np.where(logits < 0, small, 1) / (1 + small)
    return chances


def log_losses(logits: Array, labels: Array) -> Array:
    losses: Array = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - labels * logits
    return losses


def times_log(values: Array) -> Array:
    """With 0 for 0."""
    products: Array = values * np.log(np.where(values > 0, values, 1))
    return products
