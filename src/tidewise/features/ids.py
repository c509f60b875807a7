"""The hashes by which two files' rows are matched on an ID."""

import numpy as np

from tidewise._compiled import kernel
from tidewise.contracts.arrays import Array
from tidewise.features.hashing import hash_id


@kernel
def id_keys(data: Array, starts: Array, ends: Array) -> Array:
    """Of the cells `data[start:end]`. An empty cell's is EMPTY."""
    keys = np.empty(len(starts), np.int64)
    for row in range(len(starts)):
        keys[row] = hash_id(data, starts[row], ends[row])
    return keys
