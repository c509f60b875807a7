"""Learning a descriptor from pictures sorted by product.

The backbone is frozen, so each worker decodes its pictures and runs it once, on ONNX Runtime, and keeps the features
whitened and narrowed. Every epoch after that is the pooling alone.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.images import SearchModel
from tidewise.train.distributed.group import Group
from tidewise.train.loading.ahead import Ahead
from tidewise.vision.export import graph_of
from tidewise.vision.local import FEATURES, WHITENED_PICTURES, backbone_graph, squared, whitening_of
from tidewise.vision.pictures import open_picture
from tidewise.vision.running import Graph, checked_side, each_readable
from tidewise.vision.scratch import scratch_array
from tidewise.vision.search.describer import DESCRIPTORS
from tidewise.vision.search.vlad import POOLINGS
from tidewise.vision.workers import Workers

DIM = 256
NESTED = (1, 2, 4, 8)  # the leading half, quarter and eighth are taught to be descriptors too (Kusupati et al., 2022)
BATCH, TOGETHER = 64, 4  # pictures, and pictures of one product
POOLING_RATE, PROJECTION_RATE, TEMPERATURE = 3e-3, 3e-4, 0.1
SAMPLED_PICTURES, SAMPLED_FEATURES = 600, 8000
QUEUED = 4


@dataclass(frozen=True)
class SearchJob:
    out: Path
    pictures: Sequence[Path]
    """Those in one folder show one product."""
    pooling: str
    backbone: str
    epochs: int = 10
    side: int = 224


class Whitening(nn.Module):
    """Local features (batch, rows, columns, channels) to unit ones (batch, places, WIDTH)."""

    def __init__(self, sample: Array) -> None:
        super().__init__()
        self.mean, self.axes = (nn.Buffer(torch.from_numpy(each)) for each in whitening_of(sample))

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize((features.flatten(1, 2) - self.mean) @ self.axes, dim=-1)


class Head(nn.Module):
    """Pooling, then a projection that starts as half-whitened principal components."""

    def __init__(self, pooling: str, sample: Tensor) -> None:
        super().__init__()
        places = sample.flatten(0, 1)
        self.pool = POOLINGS[pooling](places[torch.randperm(len(places))[:SAMPLED_FEATURES]])
        with torch.no_grad():
            pooled = torch.cat([self.pool(part) for part in torch.split(sample, BATCH)])
        self.mean = nn.Buffer(pooled.mean(0))
        _, spreads, axes = torch.linalg.svd(pooled - self.mean, full_matrices=False)
        known = (axes * (spreads / (spreads[0] + 1e-9)).clamp(min=0.05).rsqrt()[:, None])[:DIM]
        filler = torch.randn(min(DIM, axes.shape[1]) - len(known), axes.shape[1]) / axes.shape[1] ** 0.5
        self.projection = nn.Parameter(torch.cat([known, filler]))

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize((self.pool(features) - self.mean) @ self.projection.T, dim=-1)

    def optimizer(self) -> torch.optim.Optimizer:
        pooling = {"params": list(self.pool.parameters()), "lr": POOLING_RATE}
        return torch.optim.Adam([pooling, {"params": [self.projection], "lr": PROJECTION_RATE}])


class _Served(nn.Sequential):
    def forward(self, features: Tensor) -> tuple[Tensor]:
        return (super().forward(features),)  # type: ignore[no-untyped-call]


def contrastive_loss(descriptors: Tensor, products: Tensor) -> Tensor:
    """Supervised contrastive loss (Khosla et al., 2020), at each nested size."""
    itself = torch.eye(len(products), device=products.device)
    alike = (products[:, None] == products).float() - itself
    wanted, losses = alike / alike.sum(1, keepdim=True).clamp(min=1), []
    for divisor in NESTED:
        unit = functional.normalize(descriptors[:, : descriptors.shape[1] // divisor])
        losses.append(functional.cross_entropy(unit @ unit.T / TEMPERATURE - 1e4 * itself, wanted))
    return torch.stack(losses).mean()


def epoch_of(products: Array, random: np.random.Generator) -> Iterator[Array]:
    """Every picture once, in batches that hold a few pictures of each of their products."""
    order = np.lexsort((random.random(len(products)), products))
    within = np.arange(len(order)) - np.searchsorted(products[order], products[order])
    runs = np.split(order, np.flatnonzero(within % TOGETHER == 0)[1:])
    shuffled = np.concatenate([runs[place] for place in random.permutation(len(runs))])
    yield from np.array_split(shuffled, max(len(shuffled) // BATCH, 1))


def train_describer(job: SearchJob, workers: Workers) -> SearchModel:
    checked_side(job.side)
    usable = sum(count > 1 for count in Counter(path.parent for path in job.pictures).values())
    if usable < 2 * workers.count:
        raise InputError(
            f"{usable} folder(s) hold two pictures or more; training needs {2 * workers.count}, two for each worker. "
            "Put each product's pictures in a folder of its own"
        )
    SearchModel.claim(job.out)
    backbone_graph(job.backbone)
    model = workers.run(_learn, job)
    assert model
    return model


def _learn(group: Group, job: SearchJob) -> SearchModel | None:
    torch.manual_seed(0)
    random = np.random.default_rng(group.rank)
    whitening, features, products = _own_features(group, job, random)
    head = Head(job.pooling, torch.from_numpy(features[:SAMPLED_PICTURES]).float()).to(group.device)
    group.copy_first(head)
    optimizer = head.optimizer()
    for epoch in range(1, job.epochs + 1):
        losses = []
        with Ahead(((features[rows], products[rows]) for rows in epoch_of(products, random)), QUEUED) as ready:
            for batch in group.in_step(ready):
                optimizer.zero_grad()
                if batch is not None:
                    inputs, labels = (torch.from_numpy(each).to(group.device) for each in batch)
                    (loss := contrastive_loss(head(inputs.float()), labels)).backward()  # type: ignore[no-untyped-call]
                    losses.append(loss.item())
                group.average(head)
                optimizer.step()
        group.note(f"Epoch {epoch} of {job.epochs}: loss {np.mean(losses):.3f}")
    if group.rank:
        return None
    pooling = graph_of(_Served(whitening, head), DESCRIPTORS, takes=FEATURES, channels=len(whitening.mean))
    parts = onnx.load_from_string(backbone_graph(job.backbone).read_bytes()), onnx.load_from_string(pooling)
    graph = onnx.compose.merge_models(
        onnx.compose.add_prefix(parts[0], "backbone/", rename_inputs=False),
        parts[1],
        [(f"backbone/{FEATURES}", FEATURES)],
    )
    facts = {"side": job.side, "pooling": job.pooling, "backbone": job.backbone, "dim": len(head.projection)}
    return SearchModel.publish(job.out, graph.SerializeToString(), **facts)


def _own_features(group: Group, job: SearchJob, random: np.random.Generator) -> tuple[Whitening, Array, Array]:
    """Of this worker's share of the products, in random order."""
    counts = Counter(path.parent for path in job.pictures)
    numbers = {folder: number for number, (folder, _) in enumerate(counts.most_common()[group.rank :: group.size])}
    own = [job.pictures[k] for k in random.permutation(len(job.pictures)) if job.pictures[k].parent in numbers]
    backbone = Graph(backbone_graph(job.backbone), FEATURES)
    group.note(f"Running the backbone on {len(job.pictures):,} pictures")
    skipped: list[str] = []
    read = each_readable(
        lambda path: backbone(squared(open_picture(path, 2 * job.side), job.side))[0], own, skipped.append
    )
    first = list(islice(read, WHITENED_PICTURES))
    if group.sum(len({path.parent for path, _ in first}) < 2 and len(first) < WHITENED_PICTURES)[0]:
        raise InputError(f"too few of the pictures can be read to train on. {' '.join(skipped[:1])}")
    whitening = Whitening(np.stack([each for _, each in first]))
    group.copy_first(whitening)
    rows, columns, _ = first[0][1].shape
    features, products = scratch_array((len(own), rows * columns, whitening.axes.shape[1]), np.float16), []
    for row, (path, each) in enumerate(chain(first, read)):
        features[row] = whitening(torch.from_numpy(each[None]))[0].numpy()
        products.append(numbers[path.parent])
    for warning in chain(*group.gather(skipped)):
        group.note(warning)
    return whitening, features[: len(products)], np.array(products)
