"""Arrays that may not fit in memory."""

from tempfile import TemporaryFile
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array


def scratch_array(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros, in a file with no name, so that nothing is left behind however the process ends."""
    with TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
