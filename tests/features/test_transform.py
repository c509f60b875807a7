from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tidewise.contracts.spec import Spec
from tidewise.data.stream.blocks import RequestBlock
from tidewise.data.stream.parsing import Parser
from tidewise.features import transform
from tidewise.features.index import shard_of


def keys(*cells, **feature):
    spec = Spec(features=[{"name": "x", **feature}])
    rows = Parser(spec)(RequestBlock.of([{"x": cell} for cell in cells]), np.arange(len(cells)))
    tokens = transform.Transform(spec)(rows)
    return [tokens.between(row, row + 1).keys.tolist() for row in range(len(cells))]


def test_keys_never_change_since_stored_models_depend_on_them():
    found = [*keys("a long identifier", "", kind="id"), *keys("Straße 7", kind="text"), *keys("2", kind="number")]
    assert found == [
        [1803726590762988170],
        [2761124604712019549],
        [-8528072659438983242, 3803535450577410190, 8110808402617292536],
        [5751911820453408687],
    ]
    assert shard_of(np.arange(8), 5).tolist() == [0, 0, 1, 4, 2, 3, 2, 2]


def test_spellings_of_one_id_agree_and_different_ids_do_not():
    assert len(set(map(tuple, keys("17", "17.0", " 17.00", 17, kind="id")))) == 1
    assert keys("TRUE", "False", None, kind="id") == keys("true", False, "", kind="id")
    different = ["017", "1.70", "v1.0", "v1", "a", "A", "", "\0", *map(str, range(20_000))]
    assert len(set(map(tuple, keys(*different, kind="id")))) == len(different)


def test_lists_are_their_members_and_an_empty_one_is_filled():
    one, two, empty = keys("a", "b", "", kind="id")
    assert keys("a, b", "['a', 'b']", ["a", "b"], "[]", kind="ids", separator=",") == [one + two] * 3 + [empty]


def test_text_gives_words_and_their_pairs_in_any_case_and_script():
    plain, loud, turned, chinese = keys("émile s hat", "ÉMILE's  HAT!", "hat s émile", "红色帽子", kind="text")
    assert plain == loud and len(plain) == 5 and len(set(plain) & set(turned)) == 3 and len(chinese) == 7


def test_a_float32_value_stays_on_its_side_of_a_bound():
    under, *on, missing = keys(
        "0.0999", "0.1", str(float(np.float32(0.1))), "0.0999999999", "NA", kind="buckets", bounds=[0.1]
    )
    assert on[0] == on[1] == on[2] and len({*under, *on[0], *missing}) == 3


@given(st.integers(-(10**9), 10**10))
def test_parts_of_a_time_are_the_calendars(seconds):
    moment = datetime.fromtimestamp(seconds, UTC)
    expected = [moment.hour, moment.weekday(), moment.day - 1, moment.month - 1]
    assert [transform._part.py_func(seconds, part) for part in range(4)] == expected


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ({"kind": "id", "ngrams": 3}, "takes no ngrams"),
        ({"kind": "buckets", "bounds": [2, 1]}, "bounds that rise"),
        ({"kind": "cross", "of": ["a", "b"]}, "not an earlier feature"),
    ],
)
def test_a_wrong_spec_says_why(feature, message):
    with pytest.raises(ValidationError, match=message):
        Spec(features=[{"name": "x", **feature}])
