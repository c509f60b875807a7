"""What two-tower training and its evaluation share."""

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Spec
from tidewise.features.pooling import Tokens


def item_keys(spec: Spec, tokens: Tokens) -> Array:
    """One key for each row's item. Two rows have the same item if the item tower sees the same."""
    of_item = np.array([tower == "item" for tower in spec.towers])
    running = np.append(0, (tokens.keys * of_item[tokens.fields]).cumsum())
    return np.diff(running[tokens.starts])
