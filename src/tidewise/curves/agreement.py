"""How far a result agrees with the dearest setting's, from 0 to 1, where there are no labels to judge it by."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import asdict, is_dataclass
from numbers import Real
from typing import Any

import numpy as np

from tidewise.allocate.problem import Floats

TOP = 10  # of a ranked list
ID_FIELDS = ("id", "_id", "item", "item_id", "doc_id", "document_id", "product_id", "key", "url")
MOST_CLASSES = 20


def plain(result: Any) -> Any:
    """In Python's own types, with a lazy result worked out."""
    if hasattr(result, "tolist"):
        return result.tolist()
    if is_dataclass(result) and not isinstance(result, type):
        return asdict(result)
    if hasattr(result, "model_dump"):
        return result.model_dump()
    return list(result) if isinstance(result, Iterator) else result


def is_number(result: Any) -> bool:
    return isinstance(result, Real) and not isinstance(result, bool)


def agreement(result: Any, best: Any) -> float:
    result, best = plain(result), plain(best)
    if isinstance(best, str) and isinstance(result, str):
        return _overlap(result.casefold().split(), best.casefold().split())
    if isinstance(best, Mapping) and isinstance(result, Mapping) and best:
        lists = [name for name, field in best.items() if isinstance(field, list) and field]
        return float(np.mean([agreement(result.get(name), best[name]) for name in lists or best]))
    if isinstance(best, Set) and isinstance(result, Set):
        return _overlap(result, best)
    if isinstance(best, list | tuple) and isinstance(result, list | tuple) and best:
        if all(isinstance(each, float) for each in (*best, *result)) and len(best) == len(result):
            return _closeness(math.dist(result, best), max(math.hypot(*best), math.hypot(*result)))
        if isinstance(best, tuple) and len(best) == len(result) and len({*map(type, best)}) > 1:
            return agreement(result[0], best[0])  # such as a label and its confidence
        return _ndcg(result, best)
    if isinstance(best, float) and is_number(result):
        return _closeness(abs(result - best), max(abs(best), abs(result)))
    return float(bool(result == best))


def agreement_of_numbers(results: Floats, best: Floats) -> Floats:
    """`results` is (requests, settings). A few whole numbers that recur are classes; others go by their spread."""
    distinct = np.unique(best)
    if (distinct == distinct.round()).all() and len(distinct) <= min(MOST_CLASSES, len(best) / 2):
        whole = np.isnan(results) | (results == results.round())
        if whole.all() and (len(distinct) > 1 or len(np.unique(results[~np.isnan(results)])) <= 2):
            return np.where(np.isnan(results), np.nan, results == best[:, None])
    scale = 2 * np.abs(best - np.median(best)).mean() or np.abs(best).mean() or 1.0
    return np.exp(-np.abs(results - best[:, None]) / scale)


def _closeness(distance: float, scale: float) -> float:
    return max(0.0, 1 - distance / scale) if scale > 0 else float(distance == 0)


def _overlap(found: Iterable[Any], wanted: Iterable[Any]) -> float:
    """The F1 score of the words or members."""
    ours, theirs = Counter(found), Counter(wanted)
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def _ndcg(ranked: Sequence[Any], best: Sequence[Any]) -> float:
    """The best list's first items are the relevant ones, and each is worth what its place is."""
    discounts = [1 / math.log2(place + 2) for place in range(TOP)]
    worths = dict(zip(dict.fromkeys(map(_identity, best[:TOP])), discounts, strict=False))
    found = zip(dict.fromkeys(map(_identity, ranked[:TOP])), discounts, strict=False)
    return sum(worths.get(item, 0.0) * discount for item, discount in found) / sum(w * w for w in worths.values())


def _identity(item: Any) -> str:
    """An item without its score, which differs from setting to setting."""
    item = plain(item)
    if isinstance(item, Mapping):
        ids = [item[name] for name in ID_FIELDS if name in item]
        return repr(ids[0] if ids else {name: cell for name, cell in item.items() if not isinstance(cell, float)})
    if isinstance(item, list | tuple):
        return repr([cell for cell in map(plain, item) if not isinstance(cell, float)][:1] or item)
    return repr(getattr(item, "id", item))
