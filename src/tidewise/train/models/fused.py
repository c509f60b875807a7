"""Two terms with their gradients written out. PyTorch's own would pass over the largest tensor many more times."""

from typing import Any

import torch
from torch import Tensor

from tidewise.train.models.direct.ranking import add_fm_gradient, fm_term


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
        logits, context.totals = fm_term(context.fields)
        return torch.from_numpy(logits), fields.view_as(fields)

    @staticmethod
    def backward(context: Any, slopes: Tensor, onward: Tensor) -> Tensor:  # type: ignore[override, unused-ignore]
        gradient = onward.clone(memory_format=torch.contiguous_format)
        add_fm_gradient(context.fields, context.totals, slopes.contiguous().numpy(), gradient.numpy())
        return gradient
