"""Safetensors files, memory-mapped. The library's own NumPy functions copy, and a table may not fit in memory twice."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

CODES = {"int64": "I64", "int32": "I32", "uint8": "U8", "float64": "F64", "float32": "F32", "float16": "F16"}
CODES |= {"bool": "BOOL"}
ALIGNMENT = 64  # a cache line


def create_arrays(path: Path, shapes: Mapping[str, tuple[tuple[int, ...], Any]]) -> dict[str, Array]:
    """A new file of zeros, with each array given as (shape, dtype). What is put in the arrays goes to the file."""
    header, size = {}, 0
    for name, (shape, dtype) in sorted(shapes.items(), key=lambda each: -np.dtype(each[1][1]).itemsize):
        end = size + math.prod(shape) * np.dtype(dtype).itemsize
        header[name] = {"dtype": CODES[np.dtype(dtype).name], "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + size)
        if size and hasattr(os, "posix_fallocate"):  # a full disk is then an error here, and not a signal later
            os.posix_fallocate(file.fileno(), 8 + len(text), size)
    return _views(np.memmap(path, mode="r+"))


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    stored = create_arrays(path, {name: (array.shape, array.dtype) for name, array in arrays.items()})
    for name, array in arrays.items():
        stored[name][...] = array


def read_arrays(path: Path, mapped: bool = True, copy: IO[bytes] | None = None) -> dict[str, Array]:
    """Read-only arrays, of the file or its `copy`. Raises ValueError if it does not hold what its header says."""
    try:
        return _views(np.memmap(copy or path, mode="r") if mapped else _read(path))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a file of arrays") from error


def _read(path: Path) -> Array:
    """Into memory that starts on a cache line, and that NumPy asks huge pages for."""
    room = np.empty(path.stat().st_size + ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % ALIGNMENT :][: len(room) - ALIGNMENT]
    with path.open("rb") as file:
        data = data[: file.readinto(data.data)]
    data.flags.writeable = False
    return data


def _views(data: Array) -> dict[str, Array]:
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    dtypes, body = {code: name for name, code in CODES.items()}, np.asarray(data[start:])
    return {
        name: body[slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start].tobytes()).items()
    }
