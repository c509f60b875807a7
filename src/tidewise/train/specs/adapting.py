"""What a model changes in a spec. One that the user wrote is only completed."""

import re
from itertools import pairwise
from typing import Any

from tidewise._errors import InputError
from tidewise.contracts.spec import Feature, Spec
from tidewise.train.specs.inference import ITEMS

INTERCEPT = Feature(name="intercept", kind="constant")
TREE_SPARSE_FIELDS = 256
HISTORY_FIELDS = 32
NAMES_A_HISTORY = re.compile(r"(?i)hist|seq|recent|past|previous|seen|viewed|clicked|bought")


def unchanged(spec: Spec, inferred: bool) -> Spec:
    return spec


def with_intercept(spec: Spec, inferred: bool) -> Spec:
    if any(feature.kind == "constant" for feature in spec.features):
        return spec
    return spec.with_features((*spec.features, INTERCEPT))


def for_trees(spec: Spec, inferred: bool) -> Spec:
    """Trees need no scaling, find their own buckets, and need a libsvm file's indices and a vector's numbers apart."""
    if not inferred:
        return spec

    def changed(feature: Feature) -> Feature:
        changes: dict[str, dict[str, Any]] = {
            "number": {"raw": True, "center": 0.0, "scale": 1.0},
            "sparse": {"fields": TREE_SPARSE_FIELDS},
            "vector": {"fields": min(feature.size, TREE_SPARSE_FIELDS)},
        }
        return feature.model_copy(update=changes.get(feature.kind))

    features = (changed(each) for each in spec.features if each.kind != "buckets")
    return spec.with_features(features)


def with_histories(spec: Spec, inferred: bool) -> Spec:
    """A list that is named like a history keeps its order, and shares the item column's embeddings."""
    if not inferred:
        return spec
    item = next((each.name for each in spec.features if each.kind == "id" and each.source in ITEMS), None)
    ordered = {"kind": "history", "fields": HISTORY_FIELDS, "like": item}
    features = (
        each.model_copy(update=ordered) if each.kind == "ids" and NAMES_A_HISTORY.search(each.name) else each
        for each in spec.features
    )
    return spec.with_features(features)


def with_chain(spec: Spec, inferred: bool) -> Spec:
    """Each label can be positive only if the one before it is, unless the spec says which follow which."""
    if not spec.more_labels or any(each.kind != "classes" for each in spec.labels):
        raise InputError("esmm needs labels of two classes, in their order, such as --label click,converted")
    if any(each.given for each in spec.labels):
        return spec
    chained = tuple(later.model_copy(update={"given": earlier.column}) for earlier, later in pairwise(spec.labels))
    return spec.changed(more_labels=chained)
