import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tidewise.data.cells.decimals import plain_numbers
from tidewise.data.stream.blocks import RequestBlock


def read(texts):
    return plain_numbers(RequestBlock.of([{"x": text} for text in texts]).cells(np.arange(len(texts)), ["x"]), [0])


@given(st.lists(st.from_regex(r"-?[0-9]{1,7}(\.[0-9]{0,8})?|-?\.[0-9]{1,15}|", fullmatch=True), min_size=1))
def test_a_plain_decimal_is_pythons_float_exactly(texts):
    np.testing.assert_array_equal(read(texts)[:, 0], [float(text or "nan") for text in texts])


def test_any_other_spelling_is_left_to_the_full_reader():
    for text in ("-", ".", "1.2.3", "1,5", "1e3", "NA", "--1", "1-", "+1", "1 000", "0.1234567890123456"):
        assert read(["1", text]) is None
