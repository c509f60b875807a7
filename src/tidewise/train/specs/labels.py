"""A label's kind and scale; or its two classes, and which of them a score is the chance of."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.target import MAX_GRADE, Label, Target
from tidewise.data.cells.numbers import ABSENT
from tidewise.data.stream.blocks import Block
from tidewise.data.stream.parsing import Chunk, class_of
from tidewise.train.specs.columns import MOSTLY, numbers_in

YES = {"true", "t", "yes", "y", "positive", "pos", "on", "+", "click", "clicked", "converted"}
NO = {"false", "f", "no", "n", "negative", "neg", "off", "-", "none"}
NEGATION = re.compile(r"(no|not|non|did[\W_]?not|didn'?t)[\W_]")
JOINED_NEGATIONS = ("no", "not", "non", "un")
GRADES = {(float(grade), "") for grade in range(MAX_GRADE + 1)}
MAX_STRAYS, STRAY_SHARE = 2, 0.01  # different values beside two classes, and their share of the rows
SKEWED = 2.0  # the skewness of the exponential distribution
SCALE_POINTS, ROWS_A_POINT = 21, 20  # so few values, each so common, are a whole scale


class OneClassError(InputError):
    """A log that is still growing may yet show the other."""


def infer_label(blocks: Iterable[Block], column: str, positive: str | None) -> Label:
    """Of two classes."""
    return label_of(counted(blocks, column), column, positive)


def counted(blocks: Iterable[Block], column: str) -> Counter[str]:
    """The column's cells, until there are too many different ones for classes."""
    counts, name = Counter[str](), column.casefold()
    for block in filter(None, blocks):
        found = Chunk(block, np.arange(len(block)), [name]).text(name).value_counts()
        counts.update(dict(zip(found.field("values").to_pylist(), found.field("counts").to_pylist(), strict=True)))
        if len(counts) > 1000:
            break
    return counts


def label_for(cells: Counter[str], column: str, kind: Target | None, positive: str | None, mark: str | None) -> Label:
    """Without a `kind`, the one that the cells show. `mark` is the file's decimal mark."""
    cells = Counter({text: count for text, count in cells.items() if text and (text not in ABSENT or len(cells) <= 2)})
    classes = Counter[tuple[float, str]]()
    for text, count in cells.items():
        classes[class_of(text)] += count
    if len(classes) < 2 or kind == "classes":
        return label_of(cells, column, positive)
    if kind == "rank" and len(classes) == 2 and (positive or not set(classes) <= GRADES):
        return label_of(cells, column, positive).model_copy(update={"kind": kind})
    found = numbers_in(Counter({text: count for text, count in cells.items() if re.search(r"\d", text)}), mark)
    values = np.array([value for text, value in found.values.items() for _ in range(cells[text])] if found else [])
    numeric = found is not None and len(values := values[np.isfinite(values)]) >= MOSTLY * cells.total() - 1
    if kind is None and (not numeric or positive or column.casefold() == "class" or _two_and_strays(classes)):
        return label_of(cells, column, positive)
    if not (found and numeric and np.ptp(values)):
        raise InputError(f"--target is {kind}, and the label {column!r} does not hold numbers that differ")
    if positive:
        raise InputError(f"--positive is for a label of two classes, and not for --target {kind}")
    return _numeric(column, kind or _kind_of(values), values, found.settings.get("unit", ""))


def is_graded(cells: Counter[str]) -> bool:
    """It has three grades or more, and nothing else."""
    classes = {class_of(text) for text in cells if text}
    return len(classes) > 2 and classes <= GRADES


def _two_and_strays(classes: Counter[tuple[float, str]]) -> bool:
    """A slip in a column of 0 and 1 must be refused by its line, and not turn the task into a regression."""
    strays = classes.total() - sum(count for _, count in classes.most_common(2))
    return len(classes) <= 2 + MAX_STRAYS and strays <= max(STRAY_SHARE * classes.total(), 1)


def _kind_of(values: Array) -> Target:
    if values.min() < 0:
        return "number"
    if values.max() <= 1:
        return "rate"
    return "amount" if np.mean((values - values.mean()) ** 3) > SKEWED * values.std() ** 3 else "number"


def _numeric(column: str, kind: Target, values: Array, unit: str) -> Label:
    if kind == "rank":
        return Label(column=column, kind=kind)
    low, high, different = float(values.min()), float(values.max()), len(np.unique(values))
    if (kind != "number" and low < 0) or (kind == "rate" and high > 1):
        raise InputError(f"the label {column!r} runs from {low:g} to {high:g}, so it is no {kind}; use --target number")
    on_a_scale = kind == "number" and different <= min(SCALE_POINTS, len(values) / ROWS_A_POINT)
    center, scale = float(f"{values.mean():.9g}"), float(f"{values.std():.4g}")
    return Label(
        column=column, kind=kind, center=center, scale=scale, unit=unit, bounds=(low, high) if on_a_scale else None
    )


def label_of(cells: Counter[str], column: str, positive: str | None) -> Label:
    """The commonest two classes count, so that a stray third is the one refused."""
    counts, texts = Counter[tuple[float, str]](), dict[tuple[float, str], str]()
    for text, count in cells.most_common():
        if text:
            counts[class_of(text)] += count
            texts.setdefault(class_of(text), text)
    if len(counts) < 2:
        found = f"is {texts.popitem()[1]!r} in every row" if texts else "is empty"
        raise OneClassError(f"the label {column!r} {found}; training needs rows of two classes, or numbers that differ")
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
