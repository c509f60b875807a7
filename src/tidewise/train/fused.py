"""Two terms with their gradients written out. PyTorch's own would pass over the largest tensor many more times."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tidewise.contracts.arrays import Array
from tidewise.contracts.compiled import kernel


class ExpSums(torch.autograd.Function):
    """`exp(left @ right.T) @ weights`, without the entries at `skipped`."""

    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor, weights: Tensor, skipped: tuple[Tensor, Tensor]) -> Tensor:
        powers = (left @ right.T).exp_()
        powers[skipped] = 0
        context.save_for_backward(left, right, weights[:, None], powers)
        return powers @ weights

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override, unused-ignore]
        (left, right, weights, powers), slopes = context.saved_tensors, slopes[:, None]
        return slopes * (powers @ (weights * right)), weights * (powers.T @ (slopes * left)), None, None


class FusedFm(torch.autograd.Function):
    """A factorisation machine, for float32 on a CPU. It hands its input on, to add the next layer's gradient too."""

    @staticmethod
    def forward(context: Any, fields: Tensor) -> tuple[Tensor, Tensor]:
        context.fields = fields.detach().contiguous().numpy()
        logits, context.totals = _forward(context.fields)
        return torch.from_numpy(logits), fields.view_as(fields)

    @staticmethod
    def backward(context: Any, slopes: Tensor, onward: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        arrays = (each.contiguous().numpy() for each in (slopes, onward))
        return torch.from_numpy(_backward(context.fields, context.totals, *arrays))


@kernel
def _forward(fields: Array) -> tuple[Array, Array]:
    rows, count, dim = fields.shape
    logits, totals, squares = np.empty(rows, np.float32), np.zeros((rows, dim), np.float32), np.empty(dim, np.float32)
    for row in range(rows):
        squares[:] = 0
        for field in range(count):
            for j in range(dim):
                totals[row, j] += fields[row, field, j]
                squares[j] += fields[row, field, j] * fields[row, field, j]
        pairs = np.float32(0)
        for j in range(1, dim):
            pairs += totals[row, j] * totals[row, j] - squares[j]
        logits[row] = totals[row, 0] + pairs / 2
    return logits, totals


@kernel
def _backward(fields: Array, totals: Array, slopes: Array, onward: Array) -> Array:
    gradient = np.empty_like(fields)
    for row in range(fields.shape[0]):
        slope = slopes[row]
        for field in range(fields.shape[1]):
            for j in range(fields.shape[2]):
                gradient[row, field, j] = onward[row, field, j] + slope * (totals[row, j] - fields[row, field, j])
            gradient[row, field, 0] = onward[row, field, 0] + slope
    return gradient
