"""A request's row is read the same way whatever rows come with it."""

from itertools import permutations

import numpy as np
import pytest

from tidewise._errors import InputError
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.blocks import RequestBlock
from tidewise.data.stream.parsing import Parser

DAY_S = 86_400
READINGS = {
    "number": {"1.234": 1.234, "2,5": 2.5, "1.234,5": 1234.5, "1,234.5": 1234.5, "7": 7},
    "time": {"13/01/1970": 12 * DAY_S, "01/14/1970": 13 * DAY_S, "02/02/1970": 32 * DAY_S, "1970-01-02": DAY_S},
}


def read(kind, *cells):
    parser = Parser(Spec(features=(Feature(name="x", kind=kind),)))
    return parser(RequestBlock.of([{"x": cell} for cell in cells]), np.arange(len(cells))).numbers[:, 0].tolist()


@pytest.mark.parametrize("kind", READINGS)
def test_a_cell_means_the_same_beside_any_other(kind):
    for cells in permutations(READINGS[kind], 3):
        assert read(kind, *cells) == [READINGS[kind][cell] for cell in cells]


@pytest.mark.parametrize(("kind", "doubtful"), [("number", "1,234"), ("time", "01/02/1970")])
def test_no_neighbour_settles_a_cell_that_reads_two_ways(kind, doubtful):
    for neighbour in READINGS[kind]:
        with pytest.raises(InputError, match=f"row 2: x is '{doubtful}'; .* could"):
            read(kind, neighbour, doubtful)
