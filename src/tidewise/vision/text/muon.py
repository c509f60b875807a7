"""Muon (Jordan et al., 2024): momentum, orthogonalised. PyTorch's own takes no convolutions, and works in bfloat16."""

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
QUINTIC = (3.4445, -4.7750, 2.0315)
ROUNDS = 5


class Muon:
    def __init__(self, weights: Iterable[Tensor], decay: float) -> None:
        self._momenta, self._decay = {weight: torch.zeros_like(weight) for weight in weights}, decay

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for weight, momentum in self._momenta.items():
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                weight.mul_(1 - rate * self._decay).sub_(_orthogonal(ahead.flatten(1)).view(weight.shape), alpha=rate)


def _orthogonal(matrix: Tensor) -> Tensor:
    """By Newton-Schulz iteration, which brings every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonal(matrix.T).T.contiguous()
    matrix = matrix / (matrix.square().sum().sqrt() + 1e-7)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=QUINTIC[1], alpha=QUINTIC[2]), matrix, beta=QUINTIC[0]
        )
    return matrix
