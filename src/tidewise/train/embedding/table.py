"""An embedding table that gives every int64 its own row."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array, create_arrays, read_arrays
from tidewise.contracts.durable import replacing
from tidewise.features import index
from tidewise.features.index import MAX_LOAD, MAX_ROWS, ROW_MASK
from tidewise.features.pooling import as_stored
from tidewise.train.embedding import updates
from tidewise.train.embedding.arena import Arena

CHANGED, CLOCK_SHIFT, MAX_CLOCK = 1 << 32, 33, 2**30 - 1
"""Above the row, an index entry holds whether the row was used since `_save_changes`, and when it last was."""
DAMPING = {"sgd": 0.0, "adagrad": 1e-10, "adam": 1e-8, "ftrl": 1.0}
GROWTH = 1.4  # of the index, which so stays between 54% and 75% full
SLOT_BYTES = 16
EVICTED_SHARE = 16  # one in so many goes at once, since choosing them reads the whole index
SKETCH_COUNTERS = 2**24
THREADED_FROM = 16_384  # IDs; under this, waking a thread costs more than it saves
PIECE, COPIED = 2**20, 2**14  # rows moved at a time; the second stay in the cache
FILE_VERSION = 1


class Pull(NamedTuple):
    keys: Array
    among: Array  # each key's place among the different ones
    places: Array  # the rows of those


class Table:
    """Rows of `dim` float32 numbers, learned by `optimizer`: sgd, adagrad, adam or ftrl. Threads may share one.

    `damping` is added to the optimizer's denominator. `l2` decays the rows that are pushed; `l1` is FTRL's.
    A first row is uniform within `scale` of zero, and depends only on its ID and `seed`.
    With `admit_after` above 1, an ID reads as zeros until that many pushes have held it.
    At `max_bytes`, the IDs longest unused make room for new ones. `half` stores rows as float16.
    """

    def __init__(
        self,
        dim: int,
        optimizer: str = "adagrad",
        lr: float = 0.1,
        *,
        damping: float | None = None,
        l1: float = 0.0,
        l2: float = 0.0,
        scale: float = 0.01,
        seed: int = 0,
        admit_after: int = 1,
        max_bytes: int | None = None,
        half: bool = False,
        threads: int = 1,
    ) -> None:
        if optimizer not in updates.OPTIMIZERS:
            raise InputError(f"optimizer is {optimizer!r}; expected one of {', '.join(updates.OPTIMIZERS)}")
        damping = DAMPING[optimizer] if damping is None else damping
        _check(Integral, 1, 65_536, dim=dim, threads=threads)
        _check(Integral, 1, 255, admit_after=admit_after)
        _check(Integral, 0, 2**62, seed=seed)
        _check(Real, 1e-30, 1e30, lr=lr, **({} if optimizer == "sgd" else {"damping": damping}))
        _check(Real, 0, 1e30, l1=l1, l2=l2, scale=scale)
        if l1 and optimizer != "ftrl":
            raise InputError(f"l1 is {l1}, but only ftrl takes it")
        self.dim, self._kind = int(dim), updates.OPTIMIZERS.index(optimizer)
        self._settings = np.array([lr, damping, l1, l2], np.float32)
        self._seed, self._scale, self._admit_after = int(seed), float(scale), admit_after
        self._rows = Arena(dim, np.float16 if half else np.float32)
        self._state = Arena(updates.state_width(optimizer, dim), np.float32)
        self._row_bytes = dim * self._rows.array.itemsize + 4 * self._state.array.shape[1]
        self._most, self._capped = MAX_ROWS, max_bytes is not None
        if max_bytes is not None:
            each = self._row_bytes + SLOT_BYTES / MAX_LOAD
            spare = SLOT_BYTES * index.slots_for(0)
            _check(Real, math.ceil(each + spare), 2**62, max_bytes=max_bytes)
            self._most = min(int((max_bytes - spare) / each), MAX_ROWS)
        self._slots = self._empty_slots(index.slots_for(0))
        self._count = self._used = self._clock = self._sightings = 0
        self._free = np.zeros(0, np.int64)
        self._evicted: list[Array] | None = None  # kept only once someone has asked for changes
        self._pulled: Pull | None = None  # the last; its push usually follows
        self._sketch = np.zeros(SKETCH_COUNTERS if admit_after > 1 else 0, np.uint8)
        self._threads, self._pool = threads, ThreadPoolExecutor(max(threads - 1, 1))
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """What the rows, the optimizer's state and the index take."""
        return int(self._used * self._row_bytes + self._slots.nbytes)

    def pull(self, ids: ArrayLike) -> Array:
        """A copy of each ID's row: float32, of shape `ids.shape + (dim,)`."""
        keys = as_keys(ids)
        with self._lock:
            different, among = index.distinct(keys.ravel())
            places = self._locate(different, pushing=False)
            self._pulled = Pull(keys.copy(), among, places) if self._admit_after == 1 else None
            return self._read(places if len(places) == keys.size else places.take(among)).reshape(*keys.shape, self.dim)

    def peek(self, ids: ArrayLike) -> Array:
        """Like `pull`, but it changes nothing, and an unknown ID reads as zeros, as it does in serving."""
        keys = as_keys(ids)
        with self._lock:
            return self._read(index.find(self._slots, keys.ravel())).reshape(*keys.shape, self.dim)

    def push(self, ids: ArrayLike, grads: ArrayLike) -> None:
        """One step for each different ID, on the sum of its gradients."""
        keys = as_keys(ids)
        with self._lock:
            pulled, self._pulled = self._pulled, None
            if pulled and np.array_equal(pulled.keys, keys):
                places, sums = pulled.places, _sums(grads, (*keys.shape, self.dim), pulled.among, len(pulled.places))
            else:
                keys, sums = merged(keys, grads, self.dim)
                places = self._locate(keys, pushing=True)
            shared = as_stored(self._rows.array), self._state.array, self._kind, self._settings, self._clock
            self._spread(updates.step, places, sums, *shared)

    def ids(self) -> Array:
        with self._lock:
            return self._listing(ROW_MASK)[0]

    def save(self, path: str | PathLike[str]) -> None:
        """The rows, the optimizer's state and the ages, as one safetensors file, written whole or not at all."""
        with self._lock:
            self._copy_out(path)

    def _copy_out(self, path: str | PathLike[str], since: int = 0) -> int:
        """`save`, while other threads go on, of the rows used `since` an earlier call, which returned that number.

        The copies, loaded in order, equal the table if it was at rest during the last, and has evicted nothing.
        """
        with self._lock:
            (keys, entries), clock = self._listing(ROW_MASK), self._clock
            shapes = {
                name: (each.array.shape[1], each.array.dtype)
                for name, each in (("rows", self._rows), ("state", self._state))
            }
        if 0 < since <= clock:  # or the clock has been halved
            keys, entries = (each[entries >= since << CLOCK_SHIFT] for each in (keys, entries))
        with replacing(Path(path)) as draft:
            flat = {"keys": (keys.shape, np.int64), "ages": (keys.shape, np.int32), "version": ((), np.int32)}
            stored = create_arrays(draft, {**{n: ((len(keys), w), kind) for n, (w, kind) in shapes.items()}, **flat})
            stored["keys"][:], stored["version"][...] = keys, FILE_VERSION
            for piece in pieces(len(keys), COPIED):
                places = (entries[piece] & ROW_MASK) - 1
                with self._lock:
                    rows, state = self._rows.array.take(places, axis=0), self._state.array.take(places, axis=0)
                stored["rows"][piece], stored["state"][piece] = rows, state
                stored["ages"][piece] = clock - (entries[piece] >> CLOCK_SHIFT)
        return clock

    def load(self, path: str | PathLike[str], shard: int = 0, shards: int = 1) -> None:
        """Take in the IDs of a saved table, or those of them that belong to one of `shards` shards."""
        stored = self._open(Path(path))
        with self._lock:
            if (oldest := int(stored["ages"].max(initial=0))) > self._clock:
                self._slots[self._slots[:, 1] != 0, 1] += (oldest - self._clock) << CLOCK_SHIFT
                self._clock = oldest
            for piece in pieces(len(stored["keys"]), min(PIECE, self._most)):
                own = piece.start + np.flatnonzero(index.shard_of(stored["keys"][piece].copy(), shards) == shard)
                keys = stored["keys"][own]
                places = self._find(keys)
                places[places < 0] = self._admit(keys[places < 0])
                self._rows.array[places], self._state.array[places] = stored["rows"][own], stored["state"][own]
                self._clock -= 1  # loading is no use of a row, so no time passes
                used = np.maximum(self._clock - stored["ages"][own].astype(np.int64), 0)
                index.insert(self._slots, keys, used << CLOCK_SHIFT | CHANGED | places + 1)

    def _save_changes(self, path: str | PathLike[str], everything: bool = False) -> None:
        """`keys` and `rows` used since the last call, and the keys `evicted` since. The first call writes all."""
        with self._lock, replacing(Path(path)) as draft:
            everything = everything or self._evicted is None
            keys, entries = self._listing(ROW_MASK if everything else CHANGED)
            gone = np.unique(np.concatenate([keys[:0], *([] if everything else self._evicted or [])]))
            gone, rows = gone[index.find(self._slots, gone) < 0], self._rows.array
            shapes = {"keys": (keys.shape, np.int64), "evicted": (gone.shape, np.int64)}
            stored = create_arrays(draft, {**shapes, "rows": ((len(keys), self.dim), rows.dtype)})
            stored["keys"][:], stored["evicted"][:] = keys, gone
            for piece in pieces(len(keys)):
                stored["rows"][piece] = rows.take((entries[piece] & ROW_MASK) - 1, axis=0)
            self._slots[:, 1] &= ~CHANGED
            self._evicted, self._pulled = [], None

    def _open(self, path: Path) -> dict[str, Array]:
        try:
            stored = read_arrays(path)
            version, shapes = int(stored["version"]), (stored["rows"].shape, stored["state"].shape)
            count = len(stored["keys"])
        except (OSError, ValueError, KeyError) as error:
            raise InputError(f"{path} is not a saved table: {error}") from error
        if version != FILE_VERSION:
            raise InputError(f"{path} has format version {version}; upgrade Tidewise to open it")
        if shapes != ((count, self.dim), (count, self._state.array.shape[1])):
            raise InputError(f"{path} was saved by a table with another dim or optimizer")
        return stored

    def _listing(self, mask: int) -> tuple[Array, Array]:
        """Keys and entries in the order of their rows. The index's own order would clog another index."""
        keys, entries = np.zeros((2, self._used), np.int64)
        for piece in pieces(len(self._slots)):
            slots = self._slots[piece].compress(self._slots[piece, 1] & mask != 0, axis=0)
            rows = (slots[:, 1] & ROW_MASK) - 1
            keys[rows], entries[rows] = slots[:, 0], slots[:, 1]
        return (keys, entries) if entries.all() else (keys[entries != 0], entries[entries != 0])

    def _read(self, places: Array) -> Array:
        rows = np.zeros((len(places), self.dim), np.float32)
        self._spread(updates.gather, places, rows, as_stored(self._rows.array))
        return rows

    def _find(self, keys: Array) -> Array:
        if self._clock >= MAX_CLOCK:  # halve every age
            entries = self._slots[:, 1]
            entries[:] = entries >> (CLOCK_SHIFT + 1) << CLOCK_SHIFT | entries & (CHANGED | ROW_MASK)
            self._clock //= 2
        self._clock, self._pulled = self._clock + 1, None
        places, marks = np.empty(len(keys), np.int64), self._clock << CLOCK_SHIFT | CHANGED
        self._spread(index.find_and_mark, keys, places, self._slots, marks)
        return places

    def _locate(self, keys: Array, pushing: bool) -> Array:
        """Each of some different keys' row, made if need be; -1 if it is not admitted yet."""
        places = self._find(keys)
        (missing,) = (places < 0).nonzero()
        if len(missing) and self._admit_after > 1:
            missing = missing[self._frequent(keys[missing])] if pushing else missing[:0]
        if len(missing):
            made = self._admit(new := keys[missing])
            shared = as_stored(self._rows.array), self._state.array, self._seed, self._scale
            self._spread(updates.initialise, new, made, *shared)
            places[missing] = made
        return places

    def _frequent(self, keys: Array) -> Array:
        self._sightings += len(keys)
        if self._sightings > len(self._sketch) // 4:  # or the sketch would fill, and admit everything
            self._sketch >>= 1
            self._sightings = 0
        return updates.count_sightings(keys, self._sketch) >= self._admit_after

    def _admit(self, keys: Array) -> Array:
        if self._count + len(keys) > self._most:
            self._evict(self._count + len(keys) - self._most)
        count = self._count + len(keys)
        if index.slots_for(count) > len(self._slots):
            size = min(max(index.slots_for(count), int(GROWTH * len(self._slots))), index.slots_for(self._most))
            slots = self._empty_slots(size)
            index.rehash(self._slots, slots)
            self._slots = slots
        fresh = max(len(keys) - len(self._free), 0)
        self._rows.reserve(self._used + fresh)
        self._state.reserve(self._used + fresh)
        places = np.concatenate([self._free[: len(keys)], np.arange(self._used, self._used + fresh)])
        self._free, self._used, self._count = self._free[len(keys) :], self._used + fresh, count
        index.insert(self._slots, keys, places + (self._clock << CLOCK_SHIFT | CHANGED | 1))
        return places

    def _empty_slots(self, count: int) -> Array:
        return np.zeros((count, 2), np.int64)

    def _evict(self, needed: int) -> None:
        entries = self._slots[:, 1]
        idle = np.flatnonzero((entries != 0) & (entries < self._clock << CLOCK_SHIFT))
        if needed > len(idle) or not self._capped:
            remedy = "raise max_bytes, or use smaller batches" if self._capped else "use more shards"
            raise InputError(f"the table holds at most {self._most:,} IDs, and this batch needs more; {remedy}")
        count = min(max(needed, self._most // EVICTED_SHARE), len(idle))
        keys, oldest = self._slots[idle[np.argpartition(entries[idle], count - 1)[:count]]].T.copy()
        index.remove(self._slots, keys)
        self._free, self._count = np.concatenate([self._free, (oldest & ROW_MASK) - 1]), self._count - count
        if self._evicted is not None:
            self._evicted.append(keys)

    def _spread(self, kernel: Callable[..., None], first: Array, second: Array, *shared: Any) -> None:
        """Run a kernel over two arrays, a span of them to each thread."""
        if self._threads == 1 or len(first) < THREADED_FROM:
            return kernel(first, second, *shared)
        own, *others = (slice(*ends) for ends in pairwise(np.linspace(0, len(first), self._threads + 1, dtype=int)))
        running = [self._pool.submit(kernel, first[span], second[span], *shared) for span in others]
        kernel(first[own], second[own], *shared)
        for each in running:
            each.result()
        return None


def as_keys(ids: ArrayLike) -> Array:
    keys = np.asarray(ids)
    if keys.dtype.kind not in "iu" and keys.size:
        raise InputError(f"ids have the type {keys.dtype}; expected integers of up to 64 bits")
    return _for_kernels(keys, np.int64)


def merged(ids: ArrayLike, grads: ArrayLike, dim: int) -> tuple[Array, Array]:
    """The different IDs, and the sum of each one's gradients."""
    keys = as_keys(ids)
    different, among = index.distinct(keys.ravel())
    return different, _sums(grads, (*keys.shape, dim), among, len(different))


def _sums(grads: ArrayLike, shape: tuple[int, ...], among: Array, count: int) -> Array:
    gradients = _for_kernels(grads, np.float32)
    if gradients.shape != shape:
        raise InputError(f"grads have the shape {gradients.shape}; expected {shape}")
    sums = gradients.reshape(-1, shape[-1])
    if count < len(among):
        sums = updates.summed(among, sums, count)
    if not np.isfinite(sums).all():
        raise InputError("a gradient is NaN or infinite, so no row was changed; a lower learning rate may help")
    return sums


def _for_kernels(values: ArrayLike, kind: type) -> Array:
    """Numba compiles a kernel again for an array that is read-only or has gaps."""
    array: Array = np.asarray(values, kind, "C")
    return array if array.flags.writeable else array.copy()


def pieces(count: int, size: int = PIECE) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def _check(kind: type, low: float, high: float, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
            noun = "a whole number" if kind is Integral else "a number"
            raise InputError(f"{name} is {value!r}; expected {noun} from {low:g} to {high:g}")
