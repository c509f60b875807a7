"""A linear support vector machine, with the squared hinge loss. Platt's sigmoid turns its margin into a chance."""

from collections.abc import Mapping

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT, SCORE
from tidewise.contracts.spec import Spec
from tidewise.train.distributed.group import Group
from tidewise.train.export.graphs import Graph
from tidewise.train.learner import Batch
from tidewise.train.objectives.heads import sigmoid
from tidewise.train.objectives.objective import Objective
from tidewise.train.settings import StreamSettings

FIRST_SLOPE = 2.5  # at its best the margin is 2p - 1, whose logit is about so many times that
REFIT_STEPS = 16  # workers meet no more often than this for the sigmoid's sake
MEMORY, PRIOR = 0.9, 10.0  # of the sigmoid's curvature, from one refit to the next; and what it starts from
LEAST_SLOPE = 0.1  # so that the score always rises with the margin


class Svm:
    """The sigmoid is fitted by Newton's steps, on each row's margin from just before the row is learned."""

    def __init__(self, model: str, spec: Spec, settings: StreamSettings, threads: int) -> None:
        self._shape, self._offset = (spec.fields, settings.dim), Objective(spec).heads[0].offset
        self._state = {
            "sigmoid": np.array([FIRST_SLOPE, 0.0]),
            "curvature": np.zeros((2, 2)),
            "pending": np.zeros((3, 2)),  # since the last refit: the gradient, and two rows of curvature
            "steps": np.zeros(1),
        }

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        margins = np.einsum("rfd->r", fields)
        below, above = np.maximum(1 - margins, 0), np.maximum(1 + margins, 0)
        positive, negative = _class_weights(batch)
        slopes = 2 * (negative * above - positive * below)
        self._calibrate(margins, positive, negative, group)
        return self.loss(fields, batch), slopes.repeat(self._shape[0] * self._shape[1]).reshape(fields.shape)

    def loss(self, fields: Array, batch: Batch) -> float:
        margins = np.einsum("rfd->r", fields)
        below, above = np.maximum(1 - margins, 0), np.maximum(1 + margins, 0)
        positive, negative = _class_weights(batch)
        return float(positive @ below**2 + negative @ above**2)

    def scores(self, fields: Array) -> Array:
        return self._chances(np.einsum("rfd->r", fields), self._offset).astype(np.float32)

    def state(self) -> Mapping[str, Array]:
        return self._state

    def restore(self, state: Mapping[str, Array]) -> None:
        self._state = {name: state[name].copy() for name in self._state}

    def graph(self) -> bytes:
        graph, (slope, shift) = Graph(*self._shape), self._state["sigmoid"]
        margin = graph("ReduceSum", INPUT, np.array([1, 2], np.int64), keepdims=0)
        graph.output(SCORE, graph("Sigmoid", graph.affine(margin, slope, shift + self._offset)))
        return bytes(graph)

    def _chances(self, margins: Array, offset: float = 0.0) -> Array:
        slope, shift = self._state["sigmoid"]
        return sigmoid(slope * margins + shift + offset)

    def _calibrate(self, margins: Array, positive: Array, negative: Array, group: Group) -> None:
        state, chances = self._state, self._chances(margins)
        inputs = np.stack([margins, np.ones_like(margins)])
        expected = (positive + negative) * chances
        state["pending"] += np.vstack([inputs @ (expected - positive), inputs * expected * (1 - chances) @ inputs.T])
        state["steps"] += 1
        if state["steps"][0] % REFIT_STEPS == 0:
            totals = group.sum(*state["pending"].ravel()).reshape(3, 2)
            state["curvature"] = MEMORY * state["curvature"] + totals[1:]
            state["sigmoid"] -= np.linalg.solve(state["curvature"] + PRIOR * np.eye(2), totals[0])
            state["sigmoid"][0], state["pending"][:] = max(state["sigmoid"][0], LEAST_SLOPE), 0


def _class_weights(batch: Batch) -> tuple[Array, Array]:
    """How much each row counts as a positive one, and as a negative one."""
    weights = np.float32(1) if batch.targets.weights is None else batch.targets.weights
    return weights * batch.labels, weights * (1 - batch.labels)
