"""A PyTorch network that gives an output for each label."""

from typing import Any

import torch
from torch import Tensor, nn

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Spec
from tidewise.contracts.target import Targets
from tidewise.train.export.graphs import Graph
from tidewise.train.export.tracing import graph_of_fields
from tidewise.train.learner import Batch
from tidewise.train.models.dense import Dense
from tidewise.train.models.networks import network_of
from tidewise.train.objectives.objective import Objective
from tidewise.train.settings import NetworkSettings


class Predictor(Dense):
    def build(self, model: str, spec: Spec, settings: NetworkSettings) -> nn.Module:
        self._objective = Objective(spec)
        return network_of(model, spec.fields, settings, self._objective.width)

    def objective(self, fields: Tensor, batch: Batch) -> Tensor:
        return loss_of(self.served()(fields)[0], self._objective, batch.targets)

    def served(self) -> nn.Module:
        return Outputs(self.network, self._objective.width)

    def scores(self, fields: Array) -> Array:
        return self._objective.scores(super().scores(fields))

    def graph(self) -> bytes:
        return graph_of(self.network, self._shape, self._objective)


class Outputs(nn.Module):
    """A network's outputs, in the shape that an `Objective` takes."""

    def __init__(self, network: nn.Module, width: int) -> None:
        super().__init__()
        self.network, self._width = network, width

    def forward(self, fields: Tensor) -> tuple[Tensor]:
        outputs, rows = self.network(fields), fields.shape[0]
        if outputs.shape != (rows, self._width) and (self._width > 1 or outputs.shape != (rows,)):
            wanted = "one logit" if self._width == 1 else f"{self._width} outputs, one for each label,"
            raise InputError(f"the model gave the shape {tuple(outputs.shape)}; expected {wanted} for each row")
        return (outputs.reshape(-1) if self._width == 1 else outputs,)


def graph_of(network: nn.Module, shape: tuple[int, int], objective: Objective) -> bytes:
    return objective.export(*Graph.continuing(graph_of_fields(Outputs(network, objective.width), shape, ["outputs"])))


def loss_of(outputs: Tensor, objective: Objective, targets: Targets) -> Tensor:
    loss: Tensor = _Loss.apply(outputs.float(), objective, targets)  # type: ignore[no-untyped-call, unused-ignore]
    return loss


class _Loss(torch.autograd.Function):
    """It is worked out on the CPU, so that every learner has the same one."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, objective: Objective, targets: Targets) -> Tensor:
        loss, slopes = objective(outputs.detach().cpu().numpy(), targets)
        context.slopes = torch.from_numpy(slopes).to(outputs.device)
        return outputs.new_tensor(loss)

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override, unused-ignore]
        return slope * context.slopes, None, None
