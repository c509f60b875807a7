"""GraphSAGE (Hamilton et al., 2017), with neighbour sampling. Its first weights are the features' embeddings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.features import index
from tidewise.features.pooling import Tokens
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.embedding.table import pieces
from tidewise.train.learner import Batch
from tidewise.train.loading.loader import batch_of
from tidewise.train.loading.stepping import fields_of, row_gradients, taken
from tidewise.train.models.adam import Adam
from tidewise.train.models.nodes.adjacency import sample
from tidewise.train.models.nodes.task import LEARNED, Task
from tidewise.train.settings import SageSettings

TEMPERATURE = 0.2  # of the cosines, in the softmax over a batch's targets
PATIENT_STEPS, UNJUDGED_STEPS, MOST_STEPS = 40, 150, 500  # a small graph's pass may be one step
SCORED_NODES = 2**14


class Hop(NamedTuple):
    """For each node of a layer, its own place in the layer below and its neighbours' places."""

    own: Tensor
    neighbours: Tensor
    offsets: Tensor


class Sage(nn.Module):
    """A layer takes the mean of a node and its neighbours, and a learned share more of the node itself."""

    def __init__(self, dim: int, depth: int, outputs: int, dropout: float, biased: bool) -> None:
        super().__init__()
        widths = [dim] * (depth - 1) + [outputs]
        self.layers = nn.ModuleList(nn.Linear(dim, width, bias=False) for width in widths[1:] or widths)
        self.biases = nn.ParameterList(torch.zeros(width) for width in widths)
        self.own_shares, self._dropout, self._biased = nn.Parameter(torch.zeros(depth)), dropout, biased

    def forward(self, states: Tensor, hops: Sequence[Hop]) -> Tensor:
        for depth, hop in enumerate(hops):
            if depth:
                states = self.layers[depth - 1](functional.dropout(states.relu(), self._dropout, self.training))
            elif len(hops) == 1:
                states = self.layers[0](states)
            own = states.index_select(0, hop.own)
            total = functional.embedding_bag(hop.neighbours, states, hop.offsets, mode="sum", include_last_offset=True)
            means = (own + total) / (1 + hop.offsets.diff()[:, None])
            states = means + self.own_shares[depth] * (own - means) + self._biased * self.biases[depth]
        return states


class GraphSage:
    """A pass is over the labelled nodes, or else the edges. Scoring takes every neighbour, a layer at a time."""

    def __init__(self, task: Task, tokens: Tokens, settings: SageSettings, store: EmbeddingStore, threads: int) -> None:
        torch.set_num_threads(threads)
        self._task, self._tokens, self._settings, self._store = task, tokens, settings, store
        outputs = len(task.labels.classes) if task.labels else settings.dim
        biased = bool(task.labels)  # a bias would turn all the vectors one way
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(settings.seed)
            self._network = Sage(settings.dim, len(settings.fanout), outputs, settings.dropout, biased)
        self._adam = Adam(self._network.parameters(), settings.dense_lr, settings.l2)
        self._examples = task.labels.nodes(LEARNED) if task.labels else task.edges
        steps = math.ceil(len(self._examples) / settings.batch)
        self.patience, self.unjudged = max(PATIENT_STEPS // steps, 3), max(UNJUDGED_STEPS // steps, 3)
        self.most = max(MOST_STEPS // steps, 30)

    def steps(self, epoch: int, group: Group) -> Iterator[tuple[int, float, float]]:
        examples = np.random.default_rng([self._settings.seed, epoch]).permutation(self._examples)
        random = np.random.default_rng([self._settings.seed, epoch, group.rank + 1])
        for piece in pieces(len(examples), self._settings.batch):
            own = examples[piece][group.rank :: group.size]
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(int(random.integers(2**62)))
                loss = self._step(own, random, group)
            yield len(own), loss * len(own), piece.stop / len(examples)

    @torch.no_grad()
    def outputs(self) -> Array:
        count, (starts, neighbours, _) = len(self._task.keys), self._task.adjacency
        parts = (self._batch(np.arange(piece.start, piece.stop)) for piece in pieces(count, SCORED_NODES))
        inputs = np.concatenate([fields_of(batch, self._store.peek(batch.keys), 1)[:, 0] for batch in parts])
        hop = Hop(torch.arange(count), torch.from_numpy(neighbours.astype(np.int64)), torch.tensor(starts))
        states = self._network.eval()(torch.from_numpy(inputs), [hop] * len(self._settings.fanout))
        outputs: Array = (states.softmax(1) if self._task.labels else functional.normalize(states)).numpy()
        return outputs

    def state(self) -> Mapping[str, Array]:
        return {name: each.numpy() for name, each in self._tensors().items()}

    def restore(self, state: Mapping[str, Array]) -> None:
        tensors = self._tensors()
        if any(name not in state or state[name].size != each.numel() for name, each in tensors.items()):
            raise InputError("the model's layers are not those in the checkpoint; train it afresh")
        for name, each in tensors.items():
            each.copy_(torch.tensor(state[name]).reshape(each.shape))

    def _tensors(self) -> dict[str, Tensor]:
        tensors, adam = dict[str, Tensor](), self._adam
        for (name, each), mean, squares in zip(self._network.named_parameters(), adam.means, adam.squares, strict=True):
            tensors |= {name: each.detach(), f"exp_avg.{name}": mean, f"exp_avg_sq.{name}": squares}
        return tensors | {"step.own_shares": adam.steps}

    def _step(self, examples: Array, random: np.random.Generator, group: Group) -> float:
        """An edge that is being learned is hidden from its ends' last layer, as a link to be predicted will be."""
        labels = self._task.labels
        nodes, hidden = (
            (examples, np.full(len(examples), -1)) if labels else (examples.T.ravel(), examples.T[::-1].ravel())
        )
        hops, (starts, neighbours, _) = list[Hop](), self._task.adjacency
        for most in self._settings.fanout:
            drawn, offsets = sample(
                starts, neighbours, np.ascontiguousarray(nodes), hidden, most, int(random.integers(2**62))
            )
            nodes, places = index.distinct(np.concatenate([nodes, drawn]))
            own, others = np.split(places, [len(offsets) - 1])
            hops.insert(0, Hop(*map(torch.from_numpy, (own, others, offsets))))
            hidden = np.full(len(nodes), -1)
        batch = self._batch(nodes, random)
        inputs = torch.from_numpy(fields_of(batch, self._store.pull(batch.keys), 1)).requires_grad_()
        self._network.zero_grad()
        loss, slopes = 0.0, inputs.detach()
        if len(examples):
            states = self._network.train()(inputs[:, 0], hops)
            if labels:
                mean = functional.cross_entropy(states, torch.from_numpy(labels.codes[examples]))
            else:
                sources, targets = functional.normalize(states).chunk(2)
                mean = functional.cross_entropy(sources @ targets.T / TEMPERATURE, torch.arange(len(sources)))
            mean.backward()  # type: ignore[no-untyped-call]
            assert inputs.grad is not None
            loss, slopes = mean.item(), inputs.grad / group.size
        self._store.push(batch.keys, row_gradients(batch, slopes.numpy()))
        group.average(self._network)
        self._adam.step([each.grad for each in self._network.parameters() if each.grad is not None])
        return loss

    def _batch(self, nodes: Array, dropping: np.random.Generator | None = None) -> Batch:
        """The nodes' tokens, all in one field. Dropout leaves alone a node that has only one."""
        tokens = taken(self._tokens, nodes)
        tokens.fields[:] = 0
        if dropping:
            sizes = np.diff(tokens.starts)
            kept = np.where(sizes > 1, 1 - self._settings.dropout, 1).repeat(sizes)
            tokens.weights[:] *= (dropping.random(len(kept)) < kept) / kept
        return batch_of(tokens, np.zeros(0))
