"""A quick way to read cells that are all plain decimals, as most logs' numbers are."""

import numpy as np

from tidewise._compiled import kernel
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Cells

MOST_DIGITS = 15  # so many are an exact float64, as is the power of ten, so one division rounds correctly
POWERS = np.array([float(10**power) for power in range(MOST_DIGITS + 1)])
MINUS, POINT, ZERO = b"-.0"


def plain_numbers(cells: Cells, places: list[int]) -> Array | None:
    """(rows, places), with NaN for an empty cell; or None if any cell is written another way."""
    values = np.empty((len(cells.starts), len(places)))
    return values if _read(*cells, np.array(places, np.int64), POWERS, values) else None


@kernel
def _read(data: Array, starts: Array, ends: Array, places: Array, powers: Array, values: Array) -> bool:
    for row in range(len(values)):
        for column in range(len(places)):
            start, end = starts[row, places[column]], ends[row, places[column]]
            if start == end:
                values[row, column] = np.nan
                continue
            negative, whole, digits, point = data[start] == MINUS, 0, 0, -1
            for at in range(start + negative, end):
                digit = np.int64(data[np.uint64(at)]) - ZERO
                if 0 <= digit <= 9:
                    whole, digits = 10 * whole + digit, digits + 1  # type: ignore[assignment]
                elif digit == POINT - ZERO and point < 0:
                    point = at
                else:
                    return False
            if not 0 < digits <= MOST_DIGITS:
                return False
            values[row, column] = (1 - 2 * negative) * (whole / powers[0 if point < 0 else end - 1 - point])
    return True
