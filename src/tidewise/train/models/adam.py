"""Adam for every network on PyTorch. The learners on NumPy have its twin in `direct/weights.py`."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from tidewise.train.settings import BETA1, BETA2, EPSILON


class Adam:
    """PyTorch's fused step, with its state in plain tensors. Its optimizer class takes seconds to import."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, l2: float = 0.0) -> None:
        self._parameters, self._lr, self._l2 = [each.detach() for each in parameters], lr, l2
        self.means, self.squares = ([torch.zeros_like(each) for each in self._parameters] for _ in range(2))
        self.steps = torch.zeros((), dtype=torch.int64)

    def step(self, gradients: Sequence[Tensor]) -> None:
        counts = [each.new_full((), int(self.steps)) for each in self._parameters]
        adam(
            self._parameters,
            list(gradients),
            self.means,
            self.squares,
            [],
            counts,
            fused=True,
            amsgrad=False,
            beta1=BETA1,
            beta2=BETA2,
            lr=self._lr,
            weight_decay=self._l2,
            eps=EPSILON,
            maximize=False,
        )
        self.steps += 1
        for mean in self.means:
            mean.masked_fill_(mean.abs() < 1e-30, 0)  # a dead unit's would decay into denormals, which are slow
