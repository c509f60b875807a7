"""A linear model. Every weight, the intercept too, is a row of the table, so it needs no PyTorch."""

from collections.abc import Mapping

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT
from tidewise.contracts.spec import Spec
from tidewise.train.distributed.group import Group
from tidewise.train.export.graphs import Graph
from tidewise.train.learner import Batch
from tidewise.train.objectives.objective import Objective
from tidewise.train.settings import StreamSettings


class Linear:
    """With several labels, an embedding has one number for each."""

    def __init__(self, model: str, spec: Spec, settings: StreamSettings, threads: int) -> None:
        self._shape, self._objective = (spec.fields, settings.dim), Objective(spec)

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        loss, slopes = self._objective(self._outputs(fields), batch.targets)
        if self._objective.width > 1:
            return loss, slopes[:, None].repeat(self._shape[0], 1)
        return loss, slopes.repeat(self._shape[0] * self._shape[1]).reshape(fields.shape)

    def loss(self, fields: Array, batch: Batch) -> float:
        return self._objective(self._outputs(fields), batch.targets)[0]

    def scores(self, fields: Array) -> Array:
        return self._objective.scores(self._outputs(fields))

    def state(self) -> Mapping[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        """There is nothing outside the table."""

    def graph(self) -> bytes:
        graph, axes = Graph(*self._shape), [1] if self._objective.width > 1 else [1, 2]
        return self._objective.export(graph, graph("ReduceSum", INPUT, np.array(axes), keepdims=0))

    def _outputs(self, fields: Array) -> Array:
        outputs: Array = np.einsum("rfd->rd" if self._objective.width > 1 else "rfd->r", fields)
        return outputs
