"""LightGBM's exchanges between workers, over the job's own group.

Left to itself, LightGBM listens on every interface, and takes whoever connects for a worker. Its C API accepts an
all-gather and a reduce-scatter in place of those sockets, which its Python package does not wrap.
"""

import ctypes
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_int, c_int32, c_void_p
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.train.group import Group

# As in LightGBM's meta.h. Sizes and starts are in bytes, and there is one block for each worker.
SIZES = POINTER(c_int32)
REDUCE = CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
ALL_GATHER = CFUNCTYPE(None, c_void_p, c_int32, SIZES, SIZES, c_int, c_void_p, c_int32)
REDUCE_SCATTER = CFUNCTYPE(None, c_void_p, c_int32, c_int, SIZES, SIZES, c_int, c_void_p, c_int32, POINTER(REDUCE))


@contextmanager
def joined(group: Group) -> Iterator[None]:
    """Within the block, LightGBM in this thread is one of the group's workers."""
    if group.size == 1:
        yield
        return

    def all_gather(source: int, size: int, starts: Any, sizes: Any, count: int, target: int, _: int) -> None:
        own = np.tile(_bytes_at(source, size), count)
        for rank, block in enumerate(group.exchange(own, [size] * count, sizes[:count])):
            _bytes_at(target + starts[rank], len(block))[:] = block

    def reduce_scatter(
        source: int, _: int, item_size: int, starts: Any, sizes: Any, count: int, target: int, __: int, reduce: Any
    ) -> None:
        blocks = np.concatenate([_bytes_at(source + starts[rank], sizes[rank]) for rank in range(count)])
        total, *others = group.exchange(blocks, sizes[:count], [sizes[group.rank]] * count)
        for block in others:
            reduce[0](block.ctypes.data, total.ctypes.data, item_size, len(total))
        _bytes_at(target, len(total))[:] = total

    library, functions = _library(), (REDUCE_SCATTER(_or_exit(reduce_scatter)), ALL_GATHER(_or_exit(all_gather)))
    if library.LGBM_NetworkInitWithFunctions(group.size, group.rank, *functions):
        raise ChildProcessError("LightGBM could not join the other workers")
    try:
        yield
    finally:
        library.LGBM_NetworkFree()


def _library() -> ctypes.CDLL:
    """The one that the package has loaded: from inside it, as in a wheel, or else the system's of that name."""
    packaged = Path(lightgbm.__file__).parent.glob("lib/lib_lightgbm.*")
    return ctypes.CDLL(str(next(packaged, "lib_lightgbm.so")))


def _bytes_at(address: int, size: int) -> Array:
    return np.frombuffer((ctypes.c_char * size).from_address(address) if size else bytearray(), np.uint8)


def _or_exit(function: Callable[..., None]) -> Callable[..., None]:
    """An exception cannot pass through LightGBM, which would go on with wrong sums. So the worker ends."""

    def call(*arguments: Any) -> None:
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    return call
