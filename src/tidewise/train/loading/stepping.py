"""The parts of a step, for loops other than the trainer's."""

from collections.abc import Sequence

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.features.pooling import Tokens, pool, unpool
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.learner import Batch, Learner


def fields_of(batch: Batch, rows: Array, fields: int) -> Array:
    """`rows` are those of the batch's keys."""
    tokens, pooled = batch.tokens, np.zeros((batch.tokens.rows, fields, rows.shape[1]), np.float32)
    pool(tokens.starts, tokens.fields, tokens.weights, batch.places, rows, pooled)
    return pooled


def row_gradients(batch: Batch, gradient: Array) -> Array:
    tokens = batch.tokens
    return unpool(tokens.starts, tokens.fields, tokens.weights, batch.places, gradient, len(batch.keys))


def learn(learner: Learner, store: EmbeddingStore, batch: Batch, fields: int, group: Group) -> float:
    """Returns the batch's summed loss."""
    loss, gradient = learner.step(fields_of(batch, store.pull(batch.keys), fields), batch, group)
    store.push(batch.keys, row_gradients(batch, gradient))
    return loss


def joined(parts: Sequence[Tokens]) -> Tokens:
    starts = np.append(0, np.concatenate([np.diff(part.starts) for part in parts]).cumsum())
    return Tokens(starts, *(np.concatenate([part[column] for part in parts]) for column in (1, 2, 3)))


def taken(tokens: Tokens, rows: Array) -> Tokens:
    """A copy of those rows', in that order."""
    sizes = tokens.starts[rows + 1] - tokens.starts[rows]
    starts = np.append(0, sizes.cumsum())
    own = np.arange(starts[-1]) + (tokens.starts[rows] - starts[:-1]).repeat(sizes)
    return Tokens(starts, *(part[own] for part in tokens[1:]))
