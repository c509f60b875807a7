"""One step of a model, for loops other than the trainer's."""

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.features.pooling import pool, unpool
from tidewise.train.group import Group
from tidewise.train.models import Batch, Learner
from tidewise.train.store import Store


def fields_of(batch: Batch, rows: Array, fields: int) -> Array:
    """`rows` are those of the batch's keys."""
    tokens, pooled = batch.tokens, np.zeros((batch.tokens.rows, fields, rows.shape[1]), np.float32)
    pool(tokens.starts, tokens.fields, tokens.weights, batch.places, rows, pooled)
    return pooled


def row_gradients(batch: Batch, gradient: Array) -> Array:
    tokens = batch.tokens
    return unpool(tokens.starts, tokens.fields, tokens.weights, batch.places, gradient, len(batch.keys))


def learn(learner: Learner, store: Store, batch: Batch, fields: int, group: Group) -> float:
    """Returns the batch's summed loss."""
    loss, gradient = learner.step(fields_of(batch, store.pull(batch.keys), fields), batch, group)
    store.push(batch.keys, row_gradients(batch, gradient))
    return loss
