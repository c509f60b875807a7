"""What a model learns to predict: a spec's labels and row weights, and their values for some rows."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, SerializerFunctionWrapHandler, model_serializer, model_validator

from tidewise.contracts.arrays import Array

Target = Literal["classes", "number", "amount", "rate", "rank"]
MAX_LABELS = 32
MAX_GRADE = 30  # a grade's gain is 2 ** grade - 1
MAX_QUERY_ROWS = 10_000

SETTINGS = {
    "classes": {"negative", "positive", "center", "negative_rate", "given"},
    "number": {"center", "scale", "bounds", "unit"},
    "amount": {"center", "scale", "unit"},
    "rate": {"center", "scale", "unit"},
    "rank": {"negative", "positive"},
}


class Label(BaseModel, frozen=True, extra="forbid"):
    column: str
    kind: Target = "classes"
    negative: str = ""
    positive: str = ""
    center: FiniteFloat = 0.0
    scale: FiniteFloat = Field(default=1.0, gt=0)
    """With `center`, about the label's mean and standard deviation, so that no setting depends on its unit."""
    bounds: tuple[FiniteFloat, FiniteFloat] | None = None
    """The ends of a scale, such as that of ratings, within which a score stays."""
    unit: str = ""
    negative_rate: float = Field(default=1.0, gt=0, le=1)
    """The share of the negative rows that the log kept."""
    given: str | None = None
    """The column of an earlier label, without which this one cannot be positive."""

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if stray := set(self.model_dump()) - {"column", "kind"} - SETTINGS[self.kind]:
            raise ValueError(f"the label {self.column!r} is of the kind {self.kind}, which takes no {min(stray)}")
        if (self.kind == "classes" or self.negative or self.positive) and self.negative == self.positive:
            raise ValueError(f"the label {self.column!r} needs a negative and a positive class that differ")
        if (self.kind == "amount" and self.center <= 0) or (self.kind == "rate" and not 0 < self.center < 1):
            raise ValueError(f"the label {self.column!r} needs a center, which is about its mean")
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"the label {self.column!r} needs bounds that rise")
        return self

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value != Label.model_fields[name].default}

    @property
    def source(self) -> str:
        """Its column as readers match it."""
        return self.column.strip().casefold()

    @property
    def has_classes(self) -> bool:
        return self.negative != self.positive


class Weight(BaseModel, frozen=True, extra="forbid"):
    column: str
    mean: FiniteFloat = Field(default=1.0, gt=0)
    """Weights are divided by it, so that no setting depends on their unit."""


class Targets(NamedTuple):
    labels: Array  # (rows), or (rows, labels) with NaN where one is not known; 1 throughout if there is no label
    weights: Array | None = None
    queries: Array | None = None  # a key for each row; in a batch, a query's rows are neighbours

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        columns: Any = (None if each[0] is None else np.concatenate(each) for each in zip(*parts, strict=True))
        return cls(*columns)

    def at(self, rows: Array | slice) -> "Targets":
        labels, weights, queries = self
        return Targets(
            labels[rows], None if weights is None else weights[rows], None if queries is None else queries[rows]
        )


def query_starts(queries: Array) -> Array:
    """The first row of each run of equal keys, and the end of the last."""
    changes = np.flatnonzero(queries[1:] != queries[:-1]) + 1
    return np.concatenate([[0], changes, [len(queries)]]) if len(queries) else np.zeros(1, np.int64)
