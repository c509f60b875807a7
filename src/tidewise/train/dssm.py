"""A two-tower retrieval model (DSSM): users and items meet only in the cosine of their vectors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise.features.history import Array, Matrix, Purchases

DIMENSIONS, HIDDEN = 64, 128
BATCH, NEGATIVES = 2048, 512
TEMPERATURE = 0.07
LEARNING_RATE = 0.02


class Tower(nn.Module):
    """The sum of an entity's embeddings, through a residual layer, to unit length."""

    def __init__(self, fields: list[Array]) -> None:
        super().__init__()
        self._fields = [torch.as_tensor(field, dtype=torch.long) for field in fields]
        self.tables = nn.ModuleList(nn.Embedding(int(field.max()) + 1, DIMENSIONS) for field in fields)
        for weights in self.tables.parameters():
            nn.init.normal_(weights, std=0.1)
        self.layers = nn.Sequential(nn.Linear(DIMENSIONS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIMENSIONS))

    def forward(self, entities: Tensor) -> Tensor:
        summed = torch.stack(
            [table(field[entities]) for table, field in zip(self.tables, self._fields, strict=True)]
        ).sum(0)
        return functional.normalize(summed + self.layers(summed), dim=1)


class Dssm:
    def __init__(self, users: int, kinds: Array, categories: Array, seed: int = 0) -> None:
        self._users, self._items = users, len(kinds)
        self._random = torch.Generator().manual_seed(seed)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self._user_tower = Tower([np.arange(users)])
            self._item_tower = Tower([np.arange(len(kinds)), kinds, categories])
        towers = self._user_tower, self._item_tower
        groups: list[dict[str, Any]] = [
            {"params": [each for tower in towers for each in tower.tables.parameters()]},
            {
                "params": [each for tower in towers for each in tower.layers.parameters()],
                "lr": LEARNING_RATE / 10,
            },
        ]
        self._optimizer = torch.optim.Adam(groups, lr=LEARNING_RATE, fused=True)

    def fit(self, purchases: Purchases, steps: int, on_step: Callable[[int], None]) -> None:
        """Sampled softmax, with the log of each item's chance of being a negative taken out. May be called again."""
        users, items = torch.as_tensor(purchases.users), torch.as_tensor(purchases.items)
        chances = (torch.bincount(items, minlength=self._items) + 1.0).sqrt()
        bias = (chances / chances.sum()).log()
        for step in range(steps):
            rows = torch.randint(len(users), (min(BATCH, len(users)),), generator=self._random)
            others = torch.multinomial(chances, min(NEGATIVES, self._items), replacement=True, generator=self._random)
            asking = self._user_tower(users[rows]) / TEMPERATURE
            offered = self._item_tower(torch.cat([items[rows], others]))
            bought = (asking * offered[: len(rows)]).sum(1) - bias[items[rows]]
            # Cosines are bounded, so the exponentials cannot overflow.
            passed = ((asking @ offered[len(rows) :].T).exp_() @ (-bias[others]).exp()).log()
            self._optimizer.zero_grad()
            functional.softplus(passed - bought).mean().backward()  # type: ignore[no-untyped-call]
            self._optimizer.step()
            on_step(step)

    @torch.no_grad()
    def vectors(self) -> tuple[Matrix, Matrix]:
        """Users' and items' unit vectors. The users' have one more row, their mean, for a stranger."""
        users = self._user_tower(torch.arange(self._users))
        users = torch.cat([users, functional.normalize(users.mean(0, keepdim=True), dim=1)])
        return users.numpy(), self._item_tower(torch.arange(self._items)).numpy()
