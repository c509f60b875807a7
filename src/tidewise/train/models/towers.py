"""Two-tower retrieval (DSSM): users and items meet only in the cosine of their vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise.contracts.model import SCORE
from tidewise.contracts.spec import Spec
from tidewise.train.export.pairs import COUNTERS, TEMPERATURE, TINY, negatives_of, pair_weights
from tidewise.train.learner import Batch
from tidewise.train.models.dense import Dense
from tidewise.train.models.fused import ExpSums
from tidewise.train.models.networks import perceptron
from tidewise.train.settings import NetworkSettings


class Towers(nn.Module):
    """Each is the sum of its fields, through a residual perceptron, to unit length."""

    sides: Tensor

    def __init__(self, spec: Spec, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        sides = [[float(tower == side) for tower in spec.towers] for side in ("user", "item")]
        self.register_buffer("sides", torch.tensor(sides), persistent=False)
        self.user, self.item = perceptron(dim, hidden, dim), perceptron(dim, hidden, dim)

    def forward(self, fields: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sums = (self.sides @ fields).unbind(1)
        user, item = (
            functional.normalize(total + tower(total), dim=1)
            for total, tower in zip(sums, (self.user, self.item), strict=True)
        )
        return (user * item).sum(1), user, item


class Retriever(Dense):
    """A softmax over all items, estimated from the batch's own, each weighted by how unlikely it was to be there."""

    outputs = (SCORE, "user", "item")
    network: Towers

    def build(self, model: str, spec: Spec, settings: NetworkSettings) -> nn.Module:
        self._spec, self._seen = spec, torch.zeros(COUNTERS + 1, dtype=torch.float64)
        return Towers(spec, settings.dim, settings.hidden)

    def objective(self, fields: Tensor, batch: Batch) -> Tensor:
        cosines, users, items = self.network(fields)
        drawn = negatives_of(self._spec, batch.tokens, self._seen.numpy(), self.network.training)
        places, weights = self._tensor(drawn.places), self._tensor(drawn.weights)
        own, negatives = (
            (places < len(weights)).nonzero()[:, 0],
            items[self._tensor(drawn.firsts[: len(weights)])].float(),
        )
        with torch.autocast(fields.device.type, enabled=False):
            skipped = own, places[own]  # a row's own item is no negative
            others = ExpSums.apply(users.float() / TEMPERATURE, negatives, weights, skipped) + TINY  # type: ignore[no-untyped-call, unused-ignore]
        return (
            functional.softplus(others.log() - cosines / TEMPERATURE) * self._tensor(pair_weights(batch.targets))
        ).sum()

    def served(self) -> nn.Module:
        return self.network

    def _tensors(self) -> dict[str, Tensor]:
        return {**super()._tensors(), "network.seen": self._seen}
