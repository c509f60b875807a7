"""Learning a PyTorch network: its gradients go through all-reduce, and those of its input back to the table."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.model import SCORE
from tidewise.contracts.spec import Spec
from tidewise.train.distributed.group import Group
from tidewise.train.export.tracing import graph_of_fields
from tidewise.train.learner import Batch
from tidewise.train.models.adam import Adam
from tidewise.train.models.allocator import keep_freed_memory
from tidewise.train.settings import NetworkSettings


class Dense:
    """A subclass gives the network, its loss, and the module that is served. The parameters are views of one vector,
    so a step is one all-reduce and one Adam update, and the optimizer's state is three plain arrays."""

    outputs: tuple[str, ...] = (SCORE,)

    def __init__(self, model: str, spec: Spec, settings: NetworkSettings, threads: int) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        self._device, self._shape = torch.device(Group().device), (spec.fields, settings.dim)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self.network = self.build(model, spec, settings).to(self._device)
        self._parameters = [each for each in self.network.parameters() if each.requires_grad]
        self._flat = torch.cat([torch.zeros(0, device=self._device), *(p.detach().flatten() for p in self._parameters)])
        for each, view in zip(
            self._parameters, torch.split(self._flat, [p.numel() for p in self._parameters]), strict=False
        ):
            each.data = view.view_as(each)
        self._adam, self._bf16 = Adam([self._flat], settings.dense_lr), bool(settings.bf16)

    def build(self, model: str, spec: Spec, settings: NetworkSettings) -> nn.Module:
        raise NotImplementedError

    def objective(self, fields: Tensor, batch: Batch) -> Tensor:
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
                total = self.objective(inputs, batch)
            first, *rest = torch.autograd.grad(total, [inputs, *self._parameters], materialize_grads=True)
            loss, slopes = total.item(), first.contiguous().cpu().numpy()
            gradient = torch.cat([each.flatten() for each in rest]) if rest else gradient
        group.add_up(gradient)
        self._adam.step([gradient])
        return loss, slopes

    @torch.no_grad()
    def loss(self, fields: Array, batch: Batch) -> float:
        self.network.eval()
        return self.objective(self._tensor(fields), batch).item() if len(fields) else 0.0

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
        return graph_of_fields(self.served(), self._shape, self.outputs)

    def _tensors(self) -> dict[str, Tensor]:
        adam = {"adam.mean": self._adam.means[0], "adam.squares": self._adam.squares[0], "adam.steps": self._adam.steps}
        return self.network.state_dict(prefix="network.") | adam

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)
