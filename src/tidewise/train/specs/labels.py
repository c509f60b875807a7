"""A label's two classes, and which of them a score is the chance of."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.spec import Label
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.parsing import Chunk, class_of

YES = {"true", "t", "yes", "y", "positive", "pos", "on", "+", "click", "clicked", "converted"}
NO = {"false", "f", "no", "n", "negative", "neg", "off", "-", "none"}
NEGATION = re.compile(r"(no|not|non|did[\W_]?not|didn'?t)[\W_]")
JOINED_NEGATIONS = ("no", "not", "non", "un")


class OneClassError(InputError):
    """A log that is still growing may yet show the other."""


def infer_label(blocks: Iterable[Block], column: str, positive: str | None) -> Label:
    counts, name = Counter[str](), column.casefold()
    for block in filter(None, blocks):
        found = Chunk(block, np.arange(len(block)), [name]).text(name).value_counts()
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        if len(counts) > 1000:  # it is no label, and the first row with a third value will say so
            break
    return label_of(counts, column, positive)


def label_of(cells: Counter[str], column: str, positive: str | None) -> Label:
    """The commonest two classes count, so that a stray third is the one refused."""
    counts, texts = Counter[tuple[float, str]](), dict[tuple[float, str], str]()
    for text, count in cells.most_common():
        if text:
            counts[class_of(text)] += count
            texts.setdefault(class_of(text), text)
    if len(counts) < 2:
        found = f"is {texts.popitem()[1]!r} in every row" if texts else "is empty"
        raise OneClassError(f"the label {column!r} {found}; training needs rows of two classes")
    negative, positive = in_order([texts[each] for each, _ in counts.most_common(2)], column, positive)
    return Label(column=column, negative=negative, positive=positive)


def in_order(pair: Sequence[str], column: str, positive: str | None) -> tuple[str, str]:
    """The negative class and then the positive one: the one that was named, or else the one that plainly is."""
    first, second = sorted(pair, key=class_of)
    if positive is not None:
        if class_of(positive) not in (class_of(first), class_of(second)):
            raise InputError(f"--positive is {positive!r}; the labels are {first} and {second}")
        return (first, second) if class_of(positive) == class_of(second) else (second, first)
    if not class_of(second)[1]:  # both are numbers
        return first, second
    one, other, name = (text.strip().casefold() for text in (first, second, column))
    if lead := _leaning(other, one, name) - _leaning(one, other, name):
        return (first, second) if lead > 0 else (second, first)
    raise InputError(
        f"the label {column!r} is {first[:60]!r} or {second[:60]!r}; "
        "name the one whose chance is to be scored with --positive"
    )


def _leaning(text: str, other: str, column: str) -> int:
    """Above 0 for a word that says that the event happened, and below 0 for one that says that it did not."""
    if text == column:  # as `unsubscribed` is, in a column of that name
        return 3
    if text in NO or NEGATION.match(text) or any(text == prefix + other for prefix in JOINED_NEGATIONS):
        return -1 if text not in ("f", "n") or other in YES else 0  # F and M are no such pair
    return int(text in YES and (len(text) > 1 or other in NO))
