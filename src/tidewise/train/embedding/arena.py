"""Memory for a table's rows, which must grow without a second copy."""

import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array

HUGE_PAGE = 2**21


class Arena:
    """An array (rows, width) of zeros. Pages cost memory only once written, and Linux moves them without copying.

    A `shared` one is a file in memory, which other processes can map. It has no name, so a crash leaves nothing.
    """

    def __init__(self, width: int, dtype: Any, shared: bool = False) -> None:
        self._width, self._dtype = width, np.dtype(dtype)
        self.descriptor = os.memfd_create("tidewise-table") if shared else None
        if self.descriptor is not None:
            os.fchmod(self.descriptor, 0o600)
            weakref.finalize(self, os.close, self.descriptor)
        self._memory = self._mapping(mmap.PAGESIZE)
        self.array: Array = np.zeros((0, width), dtype)

    def reserve(self, rows: int) -> None:
        if rows <= len(self.array):
            return
        rows = max(rows, len(self.array) * 5 // 4)
        size, held = rows * self._width * self._dtype.itemsize, len(self.array)
        if size > len(self._memory):
            size += -size % (HUGE_PAGE if size > HUGE_PAGE else mmap.PAGESIZE)
            del self.array
            try:
                self._memory.resize(size)
            except (BufferError, SystemError):  # a view is still alive, or the system has no mremap
                old, self._memory = self._memory, self._mapping(size)
                if self.descriptor is None:
                    self._memory.write(old)
            finally:
                self._view(held)
            if size > HUGE_PAGE:  # rows are read at random, and would miss the TLB
                with suppress(AttributeError, OSError):  # not every system has huge pages
                    self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._view(rows)

    def _view(self, rows: int) -> None:
        self.array = np.frombuffer(self._memory, self._dtype, rows * self._width).reshape(rows, self._width)

    def _mapping(self, size: int) -> mmap.mmap:
        if self.descriptor is None:
            return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        os.ftruncate(self.descriptor, size)
        return mmap.mmap(self.descriptor, size)
