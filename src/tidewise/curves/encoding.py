"""A request's features as a sparse row of numbers. Learning and reading share it, so they cannot disagree.

A number is split between the two knots around it. A category is one column. A text is its length, as a number,
and its words by their inverse document frequency. What is missing, unseen or NaN has no entry.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from tidewise.contracts.curves import LONGEST_TEXT, Term, label, tier_key

WORD = re.compile(r"\w\w+")


def words(text: str) -> set[str]:
    return set(WORD.findall(text.lower()))


def text_of(value: object) -> str:
    return "" if value is None or value != value else str(value)[:LONGEST_TEXT].strip()


def category_of(value: object) -> str:
    return tier_key(label(value))


def number_of(value: Any) -> float:
    """NaN if it is none."""
    try:
        return number if math.isfinite(number := float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


class Encoder:
    """Column 0 is the intercept. Then each term has a column for each of its knots, and one for each of its keys."""

    def __init__(self, terms: Sequence[Term]) -> None:
        self.starts, self._terms, self._idf = [1], {}, [0.0]
        for term in terms:
            start = self.starts[-1]
            columns = {key: column for column, key in enumerate(term.keys, start + len(term.knots))}
            self._terms[term.name] = term.kind, start, term.knots, columns
            self._idf += [*[0.0] * len(term.knots), *(term.idf or [0.0] * len(term.keys))]
            self.starts.append(len(self._idf))

    def __call__(self, features: Mapping[Any, Any]) -> tuple[list[int], list[float]]:
        """The columns that have an entry, and the entries."""
        columns, entries = [0], [1.0]
        for name, value in features.items():
            if (term := self._terms.get(name) or self._terms.get(str(name).strip().casefold())) is None:
                continue
            kind, start, knots, keys = term
            if kind == "category":
                if value is not None and (
                    column := (type(value) is str and keys.get(value)) or keys.get(category_of(value))
                ):
                    columns.append(column)
                    entries.append(1.0)
                continue
            if kind == "text":
                if not (text := text_of(value)):
                    continue
                known = list(filter(None, map(keys.get, words(text))))
                weights = list(map(self._idf.__getitem__, known))
                norm = math.hypot(*weights)
                columns += known
                entries += [weight / norm for weight in weights]
                value = len(text)
            if (number := number_of(value)) == number:
                above = bisect_right(knots, number)
                if 0 < above < len(knots):
                    share = (number - knots[above - 1]) / (knots[above] - knots[above - 1])
                    columns += start + above - 1, start + above
                    entries += 1 - share, share
                else:
                    columns.append(start + above - 1 if above else start)
                    entries.append(1.0)
        return columns, entries
