"""DeepWalk (Perozzi et al., 2014) with negative sampling: nodes that are near on random walks get near vectors."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
from numba import njit

from tidewise.contracts.arrays import Array
from tidewise.features import index
from tidewise.features.pooling import Tokens
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.embedding.table import pieces
from tidewise.train.models.nodes.adjacency import chance, walks
from tidewise.train.models.nodes.task import Task
from tidewise.train.settings import WalkSettings

NEGATIVES = 5  # for each place on a walk, and shared by all its window
LEAST_STEPS = 32  # a small graph gets smaller batches


class DeepWalk:
    """A pass is one walk from every node. A node has one vector, as a centre and as a context."""

    most, unjudged, patience = 30, 10, 3

    def __init__(
        self, task: Task, tokens: Tokens | None, settings: WalkSettings, store: EmbeddingStore, threads: int
    ) -> None:
        self._task, self._settings, self._store = task, settings, store
        weights = task.adjacency.weights
        self._running = np.append(0, weights.cumsum()) if len(weights) else np.zeros(0)

    def steps(self, epoch: int, group: Group) -> Iterator[tuple[int, float, float]]:
        settings, (starts, neighbours, _) = self._settings, self._task.adjacency
        random = np.random.default_rng([settings.seed, epoch])
        firsts = random.permutation(np.flatnonzero(np.diff(starts)))
        seeds = random.integers(2**62, size=len(firsts))
        for piece in pieces(len(firsts), min(settings.batch, len(firsts) // LEAST_STEPS + 2)):
            own, own_seeds = (each[piece][group.rank :: group.size].copy() for each in (firsts, seeds))
            paths = walks(starts, neighbours, self._running, own, settings.walk, own_seeds)
            nodes, places = index.distinct(paths.ravel())
            keys = self._task.keys[nodes]
            loss, gradients = _skip_gram(
                self._store.pull(keys), places.reshape(paths.shape), settings.window, own_seeds
            )
            self._store.push(keys, gradients)
            yield len(own), loss, piece.stop / len(firsts)

    def outputs(self) -> Array:
        rows = np.concatenate([self._store.peek(self._task.keys[piece]) for piece in pieces(len(self._task.keys))])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-12)
        return rows

    def state(self) -> Mapping[str, Array]:
        return {}

    def restore(self, state: Mapping[str, Array]) -> None:
        """There is nothing outside the table."""


@njit(cache=True, nogil=True, error_model="numpy", fastmath=True)  # fastmath lets the dots use vector units
def _skip_gram(rows: Array, paths: Array, window: int, seeds: Array) -> tuple[float, Array]:
    """Each walk's mean loss, summed, and the rows' gradients. Negatives come from these walks, so by degree."""
    gradients, loss, flat = np.zeros_like(rows), 0.0, paths.ravel()
    length = paths.shape[1]
    for walk in range(len(paths)):
        for step in range(length - 1):
            centre, near = paths[walk, step], min(window, length - 1 - step)
            for turn in range(near + NEGATIVES):
                if turn < near:
                    other, sign, weight = paths[walk, step + 1 + turn], 1.0, 1 - turn / window
                else:
                    drawn = chance(seeds[walk], length + step * NEGATIVES + turn - near)
                    other, sign, weight = flat[int(drawn * len(flat))], -1.0, (window + 1) / (2 * NEGATIVES)
                if other != centre:
                    dot = np.float32(0)
                    for j in range(rows.shape[1]):
                        dot += rows[centre, j] * rows[other, j]
                    wrong = 1 / (1 + math.exp(min(sign * float(dot), 30.0)))
                    loss -= weight * math.log(1 - wrong + 1e-12)
                    slope = np.float32(-sign * weight * wrong)
                    for j in range(rows.shape[1]):
                        gradients[centre, j] += slope * rows[other, j]
                    for j in range(rows.shape[1]):
                        gradients[other, j] += slope * rows[centre, j]
    return loss / ((length - 1) * (window + 1)), gradients
