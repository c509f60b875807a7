"""Logistic regression. Every weight, the intercept too, is a row of the table, so it needs no PyTorch."""

from collections.abc import Mapping

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT, SCORE
from tidewise.contracts.spec import Spec
from tidewise.train.group import Group
from tidewise.train.models import Batch, Settings

OPSET, IR_VERSION = 17, 8


class Linear:
    def __init__(self, model: str, spec: Spec, settings: Settings, threads: int) -> None:
        self._shape = spec.fields, settings.dim

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        logits = self._logits(fields)
        slopes = _sigmoid(logits) - batch.labels
        return _log_loss(logits, batch.labels), slopes.repeat(self._shape[0] * self._shape[1]).reshape(fields.shape)

    def loss(self, fields: Array, batch: Batch) -> float:
        return _log_loss(self._logits(fields), batch.labels)

    def scores(self, fields: Array) -> Array:
        return _sigmoid(self._logits(fields))

    def state(self) -> Mapping[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        """There is nothing outside the table."""

    def graph(self) -> bytes:
        from onnx import TensorProto, helper

        nodes = [
            helper.make_node("Constant", [], ["axes"], value_ints=[1, 2]),
            helper.make_node("ReduceSum", [INPUT, "axes"], ["logit"], keepdims=0),
            helper.make_node("Sigmoid", ["logit"], [SCORE]),
        ]
        fields = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["rows", *self._shape])
        score = helper.make_tensor_value_info(SCORE, TensorProto.FLOAT, ["rows"])
        graph = helper.make_graph(nodes, "lr", [fields], [score])
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        return bytes(model.SerializeToString())

    def _logits(self, fields: Array) -> Array:
        logits: Array = np.einsum("rfd->r", fields)
        return logits


def _sigmoid(logits: Array) -> Array:
    chances: Array = 0.5 + 0.5 * np.tanh(0.5 * logits)
    return chances


def _log_loss(logits: Array, labels: Array) -> float:
    return float((np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits))) - labels * logits).sum())
