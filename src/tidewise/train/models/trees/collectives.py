"""LightGBM's exchanges between workers, over connections that Tidewise makes.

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
from tidewise.train.distributed.group import Group
from tidewise.train.models.trees.peers import connected_peers

# As in LightGBM's meta.h. Sizes and starts are in bytes, and there is one block for each worker.
SIZES = POINTER(c_int32)
REDUCE = CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int32)
ALL_GATHER = CFUNCTYPE(None, c_void_p, c_int32, SIZES, SIZES, c_int, c_void_p, c_int32)
REDUCE_SCATTER = CFUNCTYPE(None, c_void_p, c_int32, c_int, SIZES, SIZES, c_int, c_void_p, c_int32, POINTER(REDUCE))
ANY_BYTES = ctypes.c_char * (2**31 - 1)  # one type for every size, since ctypes is slow to make them


@contextmanager
def joined(group: Group, host: str) -> Iterator[None]:
    """Within the block, LightGBM in this thread is one of the group's workers. The others reach this one at `host`."""

    def all_gather(source: int, size: int, starts: Any, sizes: Any, count: int, target: int, _: int) -> None:
        for rank, block in enumerate(peers.exchange([_bytes_at(source, size)] * count, sizes[:count])):
            _bytes_at(target + starts[rank], len(block))[:] = block

    def reduce_scatter(
        source: int, _: int, item_size: int, starts: Any, sizes: Any, count: int, target: int, __: int, reduce: Any
    ) -> None:
        blocks = [_bytes_at(source + starts[rank], sizes[rank]) for rank in range(count)]
        total, *others = peers.exchange(blocks, [sizes[group.rank]] * count)
        for block in others:
            reduce[0](block.ctypes.data, total.ctypes.data, item_size, len(total))
        _bytes_at(target, len(total))[:] = total

    library, functions = _library(), (REDUCE_SCATTER(_or_exit(reduce_scatter)), ALL_GATHER(_or_exit(all_gather)))
    with connected_peers(group, host) as peers:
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
    return np.frombuffer(memoryview(ANY_BYTES.from_address(address)) if size else b"", np.uint8, size)


def _or_exit(function: Callable[..., None]) -> Callable[..., None]:
    """An exception cannot pass through LightGBM, which would go on with wrong sums. So the worker ends."""

    def call(*arguments: Any) -> None:
        try:
            function(*arguments)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    return call
