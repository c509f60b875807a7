"""Two-tower retrieval (DSSM): users and items meet only in the cosine of their vectors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import SCORE
from tidewise.contracts.spec import Spec
from tidewise.features.index import distinct
from tidewise.train.dense import Dense
from tidewise.train.fused import ExpSums
from tidewise.train.models import Batch, Settings
from tidewise.train.networks import perceptron
from tidewise.train.pairs import item_keys

NEGATIVES = 512
TEMPERATURE = 0.07  # cosines are bounded, so their exponentials cannot overflow
TINY = 1e-12  # for a batch with one item, and so no negatives
COUNTERS = 2**18  # of how often each item is seen; items that share one are taken for more common than they are


class Towers(nn.Module):
    """Each is the sum of its fields, through a residual perceptron, to unit length."""

    sides: Tensor
    seen: Tensor

    def __init__(self, spec: Spec, dim: int, hidden: Sequence[int]) -> None:
        super().__init__()
        sides = [[float(tower == side) for tower in spec.towers] for side in ("user", "item")]
        self.register_buffer("sides", torch.tensor(sides), persistent=False)
        self.register_buffer("seen", torch.zeros(COUNTERS + 1, dtype=torch.float64))  # the last counts all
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

    def build(self, model: str, spec: Spec, settings: Settings) -> nn.Module:
        self._spec = spec
        return Towers(spec, settings.dim, settings.hidden)

    def objective(self, fields: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        cosines, users, items = self.network(fields)
        keys = item_keys(self._spec, batch.tokens)
        different, places = distinct(keys)
        drawn = min(NEGATIVES, len(keys))
        count = int(places[:drawn].max()) + 1
        firsts = np.maximum.accumulate(places[:drawn]).searchsorted(np.arange(count))
        own = np.flatnonzero(places < count)
        weights, negatives = self._weights(keys, different[:count], drawn), items[self._tensor(firsts)].float()
        with torch.autocast(fields.device.type, enabled=False):
            skipped = self._tensor(own), self._tensor(places[own])  # a row's own item is no negative
            others = ExpSums.apply(users.float() / TEMPERATURE, negatives, weights, skipped) + TINY  # type: ignore[no-untyped-call, unused-ignore]
        return (functional.softplus(others.log() - cosines / TEMPERATURE) * labels).sum()

    def served(self) -> nn.Module:
        return self.network

    def _weights(self, keys: Array, negatives: Array, drawn: int) -> Tensor:
        seen = self.network.seen
        if self.network.training:
            seen.index_add_(0, self._tensor(keys % COUNTERS), seen.new_ones(len(keys)))
            seen[-1] += len(keys)
        shares = (seen[self._tensor(negatives % COUNTERS)] + 0.5) / (seen[-1] + 1)
        return (1 / (1 - (1 - shares) ** drawn)).float()
