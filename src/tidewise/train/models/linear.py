"""Logistic regression. Every weight, the intercept too, is a row of the table, so it needs no PyTorch."""

from collections.abc import Mapping

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT, SCORE
from tidewise.contracts.spec import Spec
from tidewise.train.distributed.group import Group
from tidewise.train.export.graphs import Graph
from tidewise.train.learner import Batch
from tidewise.train.settings import StreamSettings


class Linear:
    def __init__(self, model: str, spec: Spec, settings: StreamSettings, threads: int) -> None:
        self._shape = spec.fields, settings.dim

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        logits = self._logits(fields)
        slopes = sigmoid(logits) - batch.labels
        return log_loss(logits, batch.labels), slopes.repeat(self._shape[0] * self._shape[1]).reshape(fields.shape)

    def loss(self, fields: Array, batch: Batch) -> float:
        return log_loss(self._logits(fields), batch.labels)

    def scores(self, fields: Array) -> Array:
        return sigmoid(self._logits(fields))

    def state(self) -> Mapping[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        """There is nothing outside the table."""

    def graph(self) -> bytes:
        graph = Graph(*self._shape)
        graph.output(SCORE, graph("Sigmoid", graph("ReduceSum", INPUT, np.array([1, 2]), keepdims=0)))
        return bytes(graph)

    def _logits(self, fields: Array) -> Array:
        logits: Array = np.einsum("rfd->r", fields)
        return logits


def sigmoid(logits: Array) -> Array:
    chances: Array = 0.5 + 0.5 * np.tanh(0.5 * logits)
    return chances


def log_loss(logits: Array, labels: Array) -> float:
    return float((np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - labels * logits).sum())
