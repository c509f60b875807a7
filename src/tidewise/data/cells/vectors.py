"""Vectors as text: a list from JSON or Parquet, or what a data frame or NumPy prints."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import LIST_SEPARATOR
from tidewise.data.cells.numbers import ABSENT

BETWEEN = f"[](){{}},;|{LIST_SEPARATOR}".encode()
AS_SPACES = bytes.maketrans(BETWEEN, b" " * len(BETWEEN))


def vectors(texts: pa.Array, size: int) -> Array:
    """(cells, size), with NaN for a cell that has none. `texts` are large strings. Raises ValueError for any other."""
    texts = pc.if_else(pc.is_in(texts, pa.array(ABSENT, texts.type)), "", texts)
    _, offsets, data = texts.buffers()
    spaced = pa.py_buffer(data.to_pybytes().translate(AS_SPACES))
    lists = pc.ascii_split_whitespace(
        pa.LargeStringArray.from_buffers(len(texts), offsets, spaced, offset=texts.offset)
    )
    members = lists.flatten()
    filled = pc.not_equal(members, "")
    sizes = np.bincount(lists.value_parent_indices().filter(filled).to_numpy(), minlength=len(texts))
    numbers = members.filter(filled).cast(pa.float64()).to_numpy()
    if not np.isin(sizes, (0, size)).all() or (np.abs(numbers) > np.finfo(np.float32).max).any():
        raise ValueError
    values = np.full((len(texts), size), np.nan)
    values[sizes > 0] = numbers.reshape(-1, size)
    return values
