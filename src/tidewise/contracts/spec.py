"""The spec, which says how a log's columns become features; and the rows that readers hand to the transform."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, FiniteFloat, SerializerFunctionWrapHandler, model_serializer, model_validator

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.stored import read_json
from tidewise.contracts.target import MAX_LABELS, Label, Targets, Weight

MAX_FEATURES = 4096
MAX_VECTOR = 4096
MAX_SPEC_BYTES = 2**24
LIST_SEPARATOR = "\x1f"
"""Readers put it between the members of a JSON or Parquet list."""

Kind = Literal[
    "id", "ids", "text", "number", "buckets", "time", "cross", "sparse", "constant", "history", "weighted", "vector"
]
Tower = Literal["user", "item"]

SETTINGS = {
    "id": {"like"},
    "ids": {"separator", "like"},
    "history": {"separator", "fields", "like"},
    "text": {"ngrams"},
    "number": {"center", "scale", "raw", "unit", "missing"},
    "buckets": {"bounds", "unit", "missing"},
    "time": {"part", "format"},
    "cross": {"of"},
    "sparse": {"fields"},
    "weighted": {"separator", "fields"},
    "vector": {"size", "centers", "scales", "fields"},
}


class Feature(BaseModel, frozen=True, extra="forbid"):
    name: str = Field(min_length=1)
    kind: Kind
    column: str | None = None
    """Left out, it is the name."""
    separator: str = Field(default="|", pattern=r"^[\x01-\x7f]$")
    ngrams: int = Field(default=2, ge=1, le=4)
    center: FiniteFloat = 0.0
    scale: FiniteFloat = Field(default=1.0, gt=0)
    raw: bool = False
    """The number is the weight as it stands, which suits only trees."""
    unit: str = ""
    """What a number may be followed by. It and `missing` hold for every feature that reads the column."""
    missing: tuple[str, ...] = ()
    """Words that stand for no number."""
    size: int = Field(default=1, ge=1, le=MAX_VECTOR)
    centers: tuple[FiniteFloat, ...] = ()
    scales: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = ()
    bounds: tuple[FiniteFloat, ...] = ()
    part: Literal["hour", "weekday", "day", "month"] = "hour"
    format: str | None = None
    of: tuple[str, ...] = ()
    fields: int = Field(default=1, ge=1, le=256)
    like: str | None = None
    """The name of the feature whose keys it shares."""
    tower: Tower | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        given = set(self.model_dump(exclude_defaults=True)) - {"name", "kind", "column", "tower"}
        if stray := given - SETTINGS.get(self.kind, set()):
            raise ValueError(f"{self.name!r} is of the kind {self.kind}, which takes no {min(stray)}")
        if self.kind == "buckets" and (not self.bounds or any(low >= high for low, high in pairwise(self.bounds))):
            raise ValueError(f"{self.name!r} needs bounds that rise")
        if {len(self.centers), len(self.scales)} - {0, self.size}:
            raise ValueError(f"{self.name!r} needs as many centers and scales as its size, or none")
        if self.kind == "cross" and len(self.of) < 2:
            raise ValueError(f"{self.name!r} needs two or more features in `of`")
        return self

    @model_serializer(mode="wrap")
    def _without_defaults(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that a release which lacks a setting still opens every model that does without it."""
        return {
            name: value
            for name, value in dump(self).items()
            if getattr(self, name) != Feature.model_fields[name].default
        }

    @property
    def source(self) -> str:
        """Its column as readers match it: in any letter case."""
        return (self.column or self.name).strip().casefold()


class Header(BaseModel, frozen=True, extra="forbid"):
    """What the columns of a file with no header are called. With no `names` they are numbered from 1."""

    names: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    """Those that a file to be scored may lack, as it may the label."""

    @classmethod
    def of(cls, text: str) -> Self:
        """From `--columns`."""
        names = tuple(name.strip() for name in text.split(","))
        if not all(names) or len(set(map(str.casefold, names))) < len(names):
            raise InputError(f"--columns is {text[:200]!r}; expected a different name for each column, such as a,b,c")
        return cls(names=names)

    def without(self, labels: Iterable[str]) -> Self:
        """One that also fits a file which lacks those columns."""
        return self.model_copy(update={"optional": tuple(labels)})

    def names_for(self, width: int) -> tuple[str, ...] | None:
        """None if they do not fit so many columns."""
        if not self.names:
            return tuple(str(place + 1) for place in range(width))
        fewer = tuple(name for name in self.names if name not in self.optional)
        return next((names for names in (self.names, fewer) if len(names) == width), None)


class Spec(BaseModel, frozen=True, extra="forbid"):
    format: Literal["tidewise.spec"] = "tidewise.spec"
    version: Literal[1, 2] = 1
    """Version 1 has at most one label, of two classes, and no weights. A spec takes the lowest that holds it."""
    label: Label | None = None
    more_labels: tuple[Label, ...] = Field(default=(), max_length=MAX_LABELS - 1)
    weight: Weight | None = None
    query: str | None = None
    """The column within whose values rows are ranked. In a sparse column, the entry `qid:` is the value."""
    header: Header | None = None
    features: tuple[Feature, ...] = Field(min_length=1, max_length=MAX_FEATURES)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        name, count = Counter(feature.name.casefold() for feature in self.features).most_common(1)[0]
        if count > 1:
            raise ValueError(f"more than one feature is named {name!r}")
        single: set[str] = set()
        originals = {None} | {feature.name for feature in self.features if not feature.like}
        for feature in self.features:
            if feature.like not in originals:
                raise ValueError(f"{feature.name!r} is like {feature.like!r}: not a feature with keys of its own")
            if unknown := set(feature.of) - single:
                raise ValueError(f"{feature.name!r} crosses {min(unknown)!r}: not an earlier feature with one value")
            if feature.kind in ("id", "buckets", "time", "cross"):
                single.add(feature.name)
        if not self.columns:
            raise ValueError("no feature reads a column")
        if len(self.sources("sparse")) > 1:
            raise ValueError("only one column may be of the kind sparse")
        return self

    @model_validator(mode="after")
    def _targets_fit(self) -> Self:
        taken = list(self.columns)
        for column in (each.column for each in (*self.labels, self.weight) if each):
            if column.strip().casefold() in taken:
                raise ValueError(f"the label or weight {column!r} cannot also be a feature, a label or a weight")
            taken.append(column.strip().casefold())
        if self.more_labels and (not self.label or any(each.negative_rate < 1 for each in self.more_labels)):
            raise ValueError("more_labels follow a label, and only that one can have a negative_rate")
        if (
            [each.kind for each in self.labels] != ["rank"]
            if self.query
            else any(e.kind == "rank" for e in self.labels)
        ):
            raise ValueError("ranking needs a query, and one label, of the kind rank")
        for place, label in enumerate(self.labels):
            earlier = [each.source for each in self.labels[:place] if each.kind == "classes"]
            if label.given and label.given.strip().casefold() not in earlier:
                raise ValueError(f"{label.column!r} is given {label.given!r}: not an earlier label of two classes")
        plain = all(set(each.model_dump()) == {"column", "negative", "positive"} for each in self.labels)
        object.__setattr__(self, "version", 1 if plain and not (self.more_labels or self.weight) else 2)
        return self

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value or name == "label"}

    @classmethod
    def load(cls, path: Path) -> Self:
        return read_json(cls, path, MAX_SPEC_BYTES)

    def text(self) -> str:
        """JSON with a line for each feature, to be edited."""
        head = json.dumps(self.model_dump(exclude={"features"}), ensure_ascii=False)
        lines = (json.dumps(each.model_dump(exclude_defaults=True), ensure_ascii=False) for each in self.features)
        return head[:-1] + ',\n "features": [\n  ' + ",\n  ".join(lines) + "\n ]}\n"

    def changed(self, **fields: Any) -> Self:
        """A copy that is checked like a new one."""
        return type(self)(**{name: getattr(self, name) for name in type(self).model_fields} | fields)

    def with_features(self, features: Iterable[Feature]) -> Self:
        return self.changed(features=tuple(features))

    @property
    def labels(self) -> tuple[Label, ...]:
        return (self.label, *self.more_labels) if self.label else ()

    def place_of(self, label: str) -> int:
        return [each.source for each in self.labels].index(label.strip().casefold())

    @property
    def score_names(self) -> list[str]:
        """Each label's column; then, for a label that is given another, its chance once that one is positive."""
        given = (f"{each.column}_given_{each.given}" for each in self.labels if each.given)
        return [*(each.column for each in self.labels), *given]

    @property
    def target_columns(self) -> list[str]:
        """Those that only training reads, as readers match them."""
        names = *(each.column for each in (*self.labels, self.weight) if each), *filter(None, [self.query])
        return [name for name in dict.fromkeys(name.strip().casefold() for name in names) if name not in self.columns]

    def sources(self, *kinds: Kind) -> list[str]:
        return list(dict.fromkeys(feature.source for feature in self.features if feature.kind in kinds))

    @cached_property
    def columns(self) -> list[str]:
        return self.sources("id", "ids", "history", "text", "number", "buckets", "time", "sparse", "weighted", "vector")

    @cached_property
    def towers(self) -> list[Tower | None]:
        """One entry for each field of a model's input. A sparse feature or a history is spread over several."""
        return [feature.tower for feature in self.features for _ in range(feature.fields)]

    @property
    def fields(self) -> int:
        return len(self.towers)


class Cells(NamedTuple):
    """UTF-8 text: a cell is `data[starts[row, column] : ends[row, column]]`."""

    data: Array
    starts: Array
    ends: Array


class Sparse(NamedTuple):
    starts: Array  # of each row's entries, and the end of the last
    indices: Array
    values: Array


@dataclass(frozen=True)
class Rows:
    cells: Cells  # the spec's columns, then its target columns
    numbers: Array  # (rows, the spec's number and bucket columns, times as Unix time, then vectors); NaN if empty
    sparse: Sparse
    targets: Targets

    @property
    def labels(self) -> Array:
        return self.targets.labels

    def __len__(self) -> int:
        return len(self.labels)
