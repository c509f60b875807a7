"""The rankers' networks. Each maps (rows, fields, dim) to a logit for each row, as a user's own must.

The first number of every embedding is its linear weight, so each starts out as a logistic regression.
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

CROSS_LAYERS, CROSS_RANK = 2, 32


class Fm(nn.Module):
    """A factorisation machine (Rendle, 2010) over fields."""

    factors: Tensor

    def __init__(self, fields: int, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))
        self.register_buffer("factors", (torch.arange(dim) > 0) / 2, persistent=False)

    def forward(self, fields: Tensor) -> Tensor:
        return self.term(fields)[0]

    def term(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and `fields` for the layers that go on from them."""
        if self.training and fields.is_cpu:
            logits, fields = FusedFm.apply(fields)  # type: ignore[no-untyped-call, unused-ignore]
        else:
            total = fields.sum(1)
            logits = total[:, 0] + ((total * total - (fields * fields).sum(1)) * self.factors).sum(1)
        return self.bias + logits, fields


class DeepFm(Fm):
    """That, and a perceptron on the same embeddings (Guo et al., 2017)."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int]) -> None:
        super().__init__(fields, dim, hidden)
        self.deep = perceptron(fields * dim, hidden, 1)

    def forward(self, fields: Tensor) -> Tensor:
        logits, fields = self.term(fields)
        return torch.add(logits, self.deep(fields.flatten(1))[:, 0])


class Dcn(nn.Module):
    """Low-rank cross layers under a perceptron (DCN V2; Wang et al., 2021)."""

    def __init__(self, fields: int, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        width = fields * dim
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, CROSS_RANK, bias=False), nn.Linear(CROSS_RANK, width))
            for _ in range(CROSS_LAYERS)
        )
        self.deep = perceptron(width, hidden, 1)

    def forward(self, fields: Tensor) -> Tensor:
        crossed = first = fields.flatten(1)
        for layer in self.crosses:
            crossed = torch.addcmul(crossed, first, layer(crossed))
        logits: Tensor = fields.sum(1)[:, 0] + self.deep(crossed)[:, 0]
        return logits


def perceptron(width: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    layers = [each for sizes in pairwise([width, *hidden]) for each in (nn.Linear(*sizes), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], outputs))


def network_of(model: str, fields: int, dim: int, hidden: Sequence[int]) -> nn.Module:
    """`model` is one of ours, or FILE.py:CLASS or MODULE:CLASS, which is made with (fields, dim)."""
    if built_in := {"fm": Fm, "deepfm": DeepFm, "dcn": Dcn}.get(model):
        network: nn.Module = built_in(fields, dim, hidden)
        return network
    home, name = model.rsplit(":", 1)
    try:
        names = runpy.run_path(str(Path(home))) if home.endswith(".py") else vars(import_module(home))
    except (OSError, ImportError, ValueError) as error:
        raise InputError(f"cannot load the model {model}: {error}") from error
    if not isinstance(network := names[name](fields, dim) if name in names else None, nn.Module):  # type: ignore[assignment]
        raise InputError(f"{home} needs a torch.nn.Module named {name}, made with (fields, dim)")
    return network
