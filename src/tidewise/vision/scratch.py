"""Arrays that may not fit in memory."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tidewise.contracts.arrays import Array, create_arrays


def scratch_array(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros, in a file that loses its name at once, so that nothing is left behind however the process ends."""
    with TemporaryDirectory(prefix="tidewise") as folder:
        return create_arrays(Path(folder, "scratch"), {"scratch": (shape, dtype)})["scratch"]
