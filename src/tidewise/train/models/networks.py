"""The rankers' networks. Each maps (rows, fields, dim) to (rows, labels), as a user's own must.

The first numbers of every embedding are its linear weights, one for each label, so each starts out as a linear model.
"""

import runpy
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from tidewise._errors import InputError
from tidewise.train.models.fused import FusedFm
from tidewise.train.settings import NetworkSettings

CROSS_LAYERS, CROSS_RANK = 2, 32


class Fm(nn.Module):
    """A factorisation machine (Rendle, 2010) over fields."""

    factors: Tensor

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], labels: int = 1) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(() if labels == 1 else labels))
        self.register_buffer("factors", (torch.arange(dim) > 0) / 2, persistent=False)
        self.mix = None if labels == 1 else nn.Parameter(torch.ones(dim - labels, labels))
        """How much each factor's products count for each label."""

    def forward(self, fields: Tensor) -> Tensor:
        return self.term(fields)[0]

    def term(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and `fields` for the layers that go on from them."""
        if self.training and fields.is_cpu and self.mix is None:
            logits, fields = FusedFm.apply(fields)  # type: ignore[no-untyped-call, unused-ignore]
            return (self.bias + logits)[:, None], fields
        total, labels = fields.sum(1), self.bias.numel()
        pairs = (total * total - (fields * fields).sum(1)) * self.factors
        mixed = pairs.sum(1, keepdim=True) if self.mix is None else pairs[:, labels:] @ self.mix
        return self.bias + total[:, :labels] + mixed, fields


class DeepFm(Fm):
    """That, and a perceptron on the same embeddings (Guo et al., 2017)."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], labels: int = 1) -> None:
        super().__init__(fields, dim, hidden, labels)
        self.deep = perceptron(fields * dim, hidden, labels)

    def forward(self, fields: Tensor) -> Tensor:
        logits, fields = self.term(fields)
        return torch.add(logits, self.deep(fields.flatten(1)))


class Dcn(nn.Module):
    """Low-rank cross layers under a perceptron (DCN V2; Wang et al., 2021)."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], labels: int = 1) -> None:
        super().__init__()
        width = fields * dim
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
            for _ in range(CROSS_LAYERS)
        )
        self.deep = perceptron(width, hidden, labels)

    def forward(self, fields: Tensor) -> Tensor:
        crossed = first = fields.flatten(1)
        for layer in self.crosses:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        return _plus_linear(self.deep(crossed), fields)


class Mmoe(nn.Module):
    """Each label's tower reads its own gated mix of the experts (Ma et al., 2018). One expert is a shared bottom."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], labels: int, experts: int) -> None:
        super().__init__()
        self.experts, self.gates = (
            nn.Linear(fields * dim, experts * hidden[0]),
            nn.Linear(fields * dim, labels * experts),
        )
        self.towers = nn.ModuleList(perceptron(hidden[0], hidden[1:], 1) for _ in range(labels))
        self._experts = experts, hidden[0]

    def forward(self, fields: Tensor) -> Tensor:
        flat = fields.flatten(1)
        gates = self.gates(flat).reshape(-1, len(self.towers), self._experts[0]).softmax(2)
        mixed = gates @ self.experts(flat).relu().reshape(-1, *self._experts)
        return _plus_linear(torch.cat([tower(mixed[:, at]) for at, tower in enumerate(self.towers)], 1), fields)


class Esmm(nn.Module):
    """A perceptron for each label, on shared embeddings. Their chances are multiplied in the loss."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int], labels: int) -> None:
        super().__init__()
        self.towers = nn.ModuleList(perceptron(fields * dim, hidden, 1) for _ in range(labels))

    def forward(self, fields: Tensor) -> Tensor:
        return _plus_linear(torch.cat([tower(fields.flatten(1)) for tower in self.towers], 1), fields)


def _plus_linear(logits: Tensor, fields: Tensor) -> Tensor:
    return logits + fields.sum(1)[:, : logits.shape[1]]


def perceptron(width: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    layers = [each for sizes in pairwise([width, *hidden]) for each in (nn.Linear(*sizes), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Linear([width, *hidden][-1], outputs))


def network_of(model: str, fields: int, settings: NetworkSettings, labels: int) -> nn.Module:
    """`model` is one of ours, or FILE.py:CLASS or MODULE:CLASS, which is made with (fields, dim)."""
    dim, hidden = settings.dim, settings.hidden
    if model == "mmoe":
        return Mmoe(fields, dim, hidden, labels, settings.experts)
    if built_in := {"fm": Fm, "deepfm": DeepFm, "dcn": Dcn, "esmm": Esmm}.get(model):
        network: nn.Module = built_in(fields, dim, hidden, labels)
        return network
    home, name = model.rsplit(":", 1)
    try:
        names = runpy.run_path(str(Path(home))) if home.endswith(".py") else vars(import_module(home))
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"cannot load the model {model}: {error}") from error
    if not isinstance(network := names[name](fields, dim) if name in names else None, nn.Module):  # type: ignore[assignment]
        raise InputError(f"{home} needs a torch.nn.Module named {name}, made with (fields, dim)")
    return network
