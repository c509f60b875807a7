"""Pooling local features (batch, places, width) into one vector: VLAD (Jégou et al., 2010), NetVLAD (Arandjelović et
al., 2016) and NeXtVLAD (Lin et al., 2018). Each starts from k-means, so it describes pictures before it has learned."""

import faiss
import torch
from torch import Tensor, nn
from torch.nn import functional

CLUSTERS = 32
GROUPS, EXPANSION = 4, 2
SHARPNESS = 10.0  # of the first soft assignments, for features of unit length


class Mean(nn.Module):
    """What the others are measured against."""

    def __init__(self, _: Tensor) -> None:
        super().__init__()

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(features.mean(1), dim=-1)


class Vlad(nn.Module):
    """Each feature adds its residual to its nearest centre. That has no gradient, so the centres stay."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.centres = nn.Buffer(_k_means(sample))

    def forward(self, features: Tensor) -> Tensor:
        nearest = (features @ self.centres.T - self.centres.square().sum(1) / 2).argmax(-1, keepdim=True)
        shares = (nearest == torch.arange(CLUSTERS, device=features.device)).to(features.dtype)
        return _residuals(shares.transpose(1, 2), features, self.centres)


class NetVlad(nn.Module):
    """The assignment is a learned softmax."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        self.centres = nn.Parameter(_k_means(sample))
        self.assign = _assigning(self.centres)

    def forward(self, features: Tensor) -> Tensor:
        return _residuals((SHARPNESS * self.assign(features)).softmax(-1).transpose(1, 2), features, self.centres)


class NextVlad(nn.Module):
    """A feature is expanded and cut into groups, each with its own assignment and a gate. The groups share the
    centres, so the output is GROUPS / EXPANSION times shorter than NetVLAD's."""

    def __init__(self, sample: Tensor) -> None:
        super().__init__()
        width = sample.shape[1]
        self.expand, self.attend = nn.Linear(width, EXPANSION * width), nn.Linear(EXPANSION * width, GROUPS)
        self.assign = nn.Linear(EXPANSION * width, GROUPS * CLUSTERS)
        with torch.no_grad():
            nn.init.orthogonal_(self.expand.weight, gain=GROUPS**0.5)
            self.expand.bias.zero_()
            self.centres = nn.Parameter(_k_means(self.expand(sample).view(GROUPS * len(sample), -1)))
            shared = _assigning(self.centres)
            self.assign.weight.copy_(torch.block_diag(*[shared.weight] * GROUPS))  # type: ignore[no-untyped-call]
            self.assign.bias.copy_(shared.bias.repeat(GROUPS))

    def forward(self, features: Tensor) -> Tensor:
        expanded, batch = self.expand(features), features.shape[0]
        shares = (SHARPNESS * self.assign(expanded)).reshape(batch, -1, CLUSTERS).softmax(-1)
        shares = shares * self.attend(expanded).sigmoid().reshape(batch, -1, 1)
        return _residuals(shares.transpose(1, 2), expanded.reshape(batch, -1, self.centres.shape[1]), self.centres)


POOLINGS = {"vlad": Vlad, "netvlad": NetVlad, "nextvlad": NextVlad, "mean": Mean}


def _residuals(shares: Tensor, features: Tensor, centres: Tensor) -> Tensor:
    """Each cluster's sum is scaled to unit length, so that a repeated pattern cannot drown the rest."""
    sums = shares @ features - shares.sum(2, keepdim=True) * centres
    return (sums * (CLUSTERS * (sums.square().sum(2, keepdim=True) + 1e-2)).rsqrt()).flatten(1)


def _assigning(centres: Tensor) -> nn.Linear:
    """Highest for the nearest centre."""
    layer = nn.Linear(centres.shape[1], len(centres))
    layer.weight.data, layer.bias.data = centres.detach().clone(), -centres.detach().square().sum(1) / 2
    return layer


def _k_means(sample: Tensor) -> Tensor:
    means = faiss.Kmeans(sample.shape[1], CLUSTERS, niter=10, seed=0, min_points_per_centroid=1)
    means.train(sample.repeat(-(-CLUSTERS // len(sample)), 1).numpy())
    return torch.tensor(means.centroids)
