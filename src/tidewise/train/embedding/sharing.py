"""A shard's table in memory that the workers on its machine map, so that a pull copies no row through a socket.

Only the shard writes, so a worker that dies cannot leave a row half changed. A worker makes the first value of a new
ID for itself, and the shard makes the same one when the push comes.
"""

import mmap
import os
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel

from tidewise.contracts.arrays import Array
from tidewise.features import index
from tidewise.features.pooling import as_stored
from tidewise.train.embedding import updates
from tidewise.train.embedding.arena import Arena
from tidewise.train.embedding.table import Table

CAN_SHARE = hasattr(os, "memfd_create")


class Region(NamedTuple):
    """Where another process finds a shared array."""

    path: str
    inode: int
    shape: tuple[int, int]
    dtype: str


class Layout(BaseModel):
    """It holds for as long as the number in `counter` is `writes`."""

    slots: Region
    rows: Region
    counter: Region
    writes: int
    seed: int
    scale: float | None  # of a first value, unless a new ID reads as zeros


class SharedTable(Table):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._rows, self._counter = Arena(self.dim, self._rows.array.dtype, shared=True), Arena(1, np.int64, True)
        self._counter.reserve(1)

    def pull(self, ids: ArrayLike) -> Array:
        with self._lock:
            self._counter.array += 1
            return super().pull(ids)

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        with self._lock:
            self._counter.array += 1
            super().push(ids, grads)

    def load(self, path: str | PathLike[str], shard: int = 0, shards: int = 1) -> None:
        with self._lock:
            self._counter.array += 1
            super().load(path, shard, shards)

    def layout(self) -> bytes:
        with self._lock:
            slots, rows, counter = map(_region_of, (self._index, self._rows, self._counter))
            writes, scale = self._counter.array.item(), self._scale if self._admit_after == 1 else None
        layout = Layout(slots=slots, rows=rows, counter=counter, writes=writes, seed=self._seed, scale=scale)
        return layout.model_dump_json().encode()

    def _empty_slots(self, count: int) -> Array:
        self._index = Arena(2, np.int64, shared=True)
        self._index.reserve(count)
        return self._index.array


class MappedTables:
    """A worker's view of the tables of all shards. It cannot write to them."""

    def __init__(self) -> None:
        self._arrays: dict[Region, Array] = {}

    def read(self, replies: Sequence[bytes], keys: Array) -> Array | None:
        """The rows that a pull would give, from each shard's layout. None if a table has been written to since.

        Raises `OSError` if their memory cannot be reached, as from another machine or another user's process.
        """
        layouts = [Layout.model_validate_json(each) for each in replies]
        self._map([region for each in layouts for region in (each.slots, each.rows, each.counter)])
        first, owners = layouts[0], index.shard_of(keys, len(layouts))
        rows, new = np.zeros((len(keys), first.rows.shape[1]), np.float32), np.ones(len(keys), np.bool_)
        for shard, layout in enumerate(layouts):
            own, places = np.flatnonzero(owners == shard), np.full(len(keys), -1)
            places[own] = index.find(self._arrays[layout.slots], keys[own])
            if places.max(initial=-1) >= layout.rows.shape[0]:
                return None
            updates.gather(places, rows, as_stored(self._arrays[layout.rows]))
            new &= places < 0
        if first.scale is not None and len(at := np.flatnonzero(new)):
            made, no_state = np.empty((len(at), rows.shape[1]), first.rows.dtype), np.empty((len(at), 0), np.float32)
            updates.initialise(keys[at], np.arange(len(at)), as_stored(made), no_state, first.seed, first.scale)
            rows[at] = made
        return rows if all(self._arrays[each.counter].item() == each.writes for each in layouts) else None

    def _map(self, regions: Sequence[Region]) -> None:
        """Those and no others, so that an index which a shard has outgrown is freed."""
        self._arrays = {each: self._arrays[each] if each in self._arrays else _mapped(each) for each in regions}


def _region_of(arena: Arena) -> Region:
    assert arena.descriptor is not None
    path, (rows, width) = f"/proc/{os.getpid()}/fd/{arena.descriptor}", arena.array.shape
    return Region(path, os.fstat(arena.descriptor).st_ino, (rows, width), arena.array.dtype.name)


def _mapped(region: Region) -> Array:
    path = Path(region.path)
    if path.stat().st_ino == region.inode:  # in another container, that path is some other process's file
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_ino == region.inode:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return np.ndarray(region.shape, region.dtype, memory)
    raise FileNotFoundError(region.path)
