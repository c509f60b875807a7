"""Learning a PyTorch network: its gradients go through all-reduce, and those of its input back to the table."""

import io
import logging
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT, SCORE
from tidewise.contracts.spec import Spec
from tidewise.scoring.scorer import session
from tidewise.train.distributed.group import Group
from tidewise.train.models.allocator import keep_freed_memory
from tidewise.train.models.networks import network_of
from tidewise.train.recipes import BETA1, BETA2, EPSILON, Batch, Settings

EXPORT_TOLERANCE = 1e-5


class Dense:
    """A subclass gives the network, its loss, and the module that is served. The parameters are views of one vector,
    so a step is one all-reduce and one Adam update, and the optimizer's state is three plain arrays."""

    outputs: tuple[str, ...] = (SCORE,)

    def __init__(self, model: str, spec: Spec, settings: Settings, threads: int) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._device, self._lr, self._shape = (
            torch.device(Group().device),
            settings.dense_lr,
            (spec.fields, settings.dim),
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.network = self.build(model, spec, settings).to(self._device)
        self._parameters = [each for each in self.network.parameters() if each.requires_grad]
        self._flat = torch.cat([torch.zeros(0, device=self._device), *(p.detach().flatten() for p in self._parameters)])
        for each, view in zip(
            self._parameters, torch.split(self._flat, [p.numel() for p in self._parameters]), strict=False
        ):
            each.data = view.view_as(each)
        self._adam = {"mean": torch.zeros_like(self._flat), "squares": torch.zeros_like(self._flat)}
        self._adam["steps"] = torch.zeros((), dtype=torch.int64)
        self._bf16 = bool(settings.bf16)

    def build(self, model: str, spec: Spec, settings: Settings) -> nn.Module:
        raise NotImplementedError

    def objective(self, fields: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def served(self) -> nn.Module:
        """Maps fields to `outputs`."""
        raise NotImplementedError

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        loss, slopes, gradient = 0.0, fields, torch.zeros_like(self._flat)
        if len(fields):
            if not self.network.training:
                self.network.train()
            inputs = self._tensor(fields).requires_grad_()
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._bf16):
                total = self.objective(inputs, self._tensor(batch.labels), batch)
            first, *rest = torch.autograd.grad(total, [inputs, *self._parameters], materialize_grads=True)
            loss, slopes = total.item(), first.contiguous().cpu().numpy()
            gradient = torch.cat([each.flatten() for each in rest]) if rest else gradient
        group.add_up(gradient)
        steps = int(self._adam["steps"].add_(1))
        mean = self._adam["mean"].lerp_(gradient, 1 - BETA1)
        squares = self._adam["squares"].mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
        unbias = math.sqrt(1 - BETA2**steps)
        self._flat.addcdiv_(mean, squares.sqrt().add_(EPSILON * unbias), value=-self._lr * unbias / (1 - BETA1**steps))
        mean.masked_fill_(mean.abs() < 1e-30, 0)  # a dead unit's would decay into denormals, which are slow
        return loss, slopes

    @torch.no_grad()
    def loss(self, fields: Array, batch: Batch) -> float:
        self.network.eval()
        return self.objective(self._tensor(fields), self._tensor(batch.labels), batch).item() if len(fields) else 0.0

    @torch.no_grad()
    def scores(self, fields: Array) -> Array:
        scores: Array = self.served().eval()(self._tensor(fields))[0].cpu().numpy()
        return scores

    def state(self) -> Mapping[str, Array]:
        return {name: tensor.cpu().numpy() for name, tensor in self._tensors().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        tensors = self._tensors()
        if {name: tuple(each.shape) for name, each in tensors.items()} != {n: each.shape for n, each in state.items()}:
            raise InputError("the model's layers are not those in the checkpoint; train it afresh")
        for name, tensor in tensors.items():
            tensor.copy_(torch.tensor(state[name]))

    def graph(self) -> bytes:
        """By tracing, which is seconds faster, or else by `torch.export`. Either must give the network's scores."""
        probe = np.random.default_rng(0).normal(0, 0.1, (7, *self._shape)).astype(np.float32)
        for export in (self._traced, self._exported):
            try:
                with warnings.catch_warnings(action="ignore"):
                    graph = export(self.served().eval(), self._tensor(probe[:3]))
                error = np.abs(session(graph).run([SCORE], {INPUT: probe})[0] - self.scores(probe)).max()
                if error <= EXPORT_TOLERANCE:
                    return graph
                why = f"its scores there differ by {error:.2g}"
            except Exception as failure:  # the exporters raise many kinds
                why = str(failure).strip().splitlines()[0]
        raise InputError(f"the model cannot be exported to ONNX: {why}")

    def _traced(self, module: nn.Module, example: Tensor) -> bytes:
        file: Any = io.BytesIO()
        axes = {name: {0: "rows"} for name in (INPUT, *self.outputs)}
        names: dict[str, Any] = {"input_names": [INPUT], "output_names": list(self.outputs)}
        torch.onnx.export(module, (example,), file, dynamo=False, dynamic_axes=axes, opset_version=17, **names)
        return bytes(file.getvalue())

    def _exported(self, module: nn.Module, example: Tensor) -> bytes:
        names: dict[str, Any] = {"input_names": [INPUT], "output_names": list(self.outputs)}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program: Any = torch.onnx.export(
            module, (example,), dynamo=True, dynamic_shapes=({0: torch.export.Dim("rows")},), verbose=False, **names
        )
        return bytes(program.model_proto.SerializeToString())

    def _tensors(self) -> dict[str, Tensor]:
        return self.network.state_dict(prefix="network.") | {f"adam.{name}": each for name, each in self._adam.items()}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


class Classifier(Dense):
    def build(self, model: str, spec: Spec, settings: Settings) -> nn.Module:
        return network_of(model, spec.fields, settings.dim, settings.hidden)

    def objective(self, fields: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        logits = self.network(fields)
        if logits.shape not in (labels.shape, (*labels.shape, 1)):
            raise InputError(f"the model gave the shape {tuple(logits.shape)}; expected one logit for each row")
        return functional.binary_cross_entropy_with_logits(logits.reshape(-1).float(), labels, reduction="sum")

    def served(self) -> nn.Module:
        return _Chances(self.network)


class _Chances(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, fields: Tensor) -> tuple[Tensor]:
        return (self.network(fields).reshape(-1).sigmoid(),)
