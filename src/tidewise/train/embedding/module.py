"""A table or a parameter server, as a PyTorch module."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tidewise.features.index import distinct
from tidewise.train.embedding.table import as_keys


class Embedding(nn.Module):
    """Like `nn.Embedding`, for any int64, on a `Table` or a parameter server's client.

    The rows are not among its parameters. Call `step()` once after each `backward()`, as with an optimizer.
    In evaluation mode it admits no ID, and an unknown one reads as zeros.
    """

    def __init__(self, table: Any) -> None:
        super().__init__()
        self._table = table
        self._pulled: list[tuple[Any, Tensor]] = []

    def forward(self, ids: Tensor) -> Tensor:
        keys, places = distinct(as_keys(ids.cpu().numpy()).ravel())
        rows = torch.from_numpy(self._table.pull(keys) if self.training else self._table.peek(keys)).to(ids.device)
        if self.training and torch.is_grad_enabled():
            self._pulled.append((keys, rows.requires_grad_()))
        return rows.index_select(0, torch.from_numpy(places).to(ids.device)).view(*ids.shape, self._table.dim)

    def step(self) -> None:
        """Push the gradients. It pushes even when there are none, since other workers may be waiting for that."""
        pulled, self._pulled = self._pulled, []
        keys, gradients = [np.zeros(0, np.int64)], [np.zeros((0, self._table.dim), np.float32)]
        for own, rows in pulled:
            if rows.grad is not None:
                keys.append(own)
                gradients.append(rows.grad.cpu().numpy())
        self._table.push(np.concatenate(keys), np.concatenate(gradients))
