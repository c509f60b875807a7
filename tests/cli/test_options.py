import pytest


@pytest.mark.parametrize(
    "words",
    ["curves log.csv --out a --out=b", "train lr log.csv --out a --out b", "images text a.png --out a --out b"],
)
def test_an_option_with_one_value_is_refused_twice(tidewise, words):
    status, _, error = tidewise(*words.split())
    assert status == 2 and "--out is given 2 times" in error


def test_flags_and_lists_may_be_repeated(tidewise):
    _, _, error = tidewise("train", "lr", "absent.csv", "--out", "m", *["--set", "lr=1", "--resume"] * 2)
    assert "absent.csv does not exist" in error
