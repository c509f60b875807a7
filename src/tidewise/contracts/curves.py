"""The curves file: value and cost per tier for each group of requests."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, model_validator

from tidewise.contracts.stored import read_json

LOG_COLUMNS = {
    *("version", "time", "id", "knob", "tier", "probability", "weight", "chosen", "worth", "price", "cost"),
    *("tier_values", "tier_costs", "value", "revenue", "outcome", "request", "request_id", "request id"),
}
MAX_GROUPS = 1_000_000
MAX_FEATURES, LONGEST_TEXT = 256, 8192  # the rest of a longer text is not read
MAX_BYTES = 512 * 2**20


class Curve(BaseModel, frozen=True):
    values: tuple[FiniteFloat, ...]
    costs: tuple[Annotated[FiniteFloat, Field(ge=0)], ...]


class Feature(BaseModel, frozen=True):
    name: str
    edges: tuple[FiniteFloat, ...] | None = None
    """For a number, where its bins meet; a value on an edge belongs to the bin above."""


class Term(BaseModel, frozen=True):
    """One feature of a model. `curves.encoding` says what its columns are."""

    name: str
    kind: Literal["number", "category", "text"]
    knots: tuple[FiniteFloat, ...] = ()
    keys: tuple[str, ...] = ()
    idf: tuple[Annotated[FiniteFloat, Field(gt=0)], ...] = ()

    @model_validator(mode="after")
    def _whole(self) -> Self:
        rising = list(self.knots) == sorted(set(self.knots)) and bool(self.knots) != (self.kind == "category")
        if not rising or len(self.idf) != len(self.keys) * (self.kind == "text"):
            raise ValueError(f"the knots and keys of {self.name!r} are not those of a {self.kind}")
        return self


class FeatureModel(BaseModel, frozen=True):
    terms: tuple[Term, ...] = Field(max_length=MAX_FEATURES)
    weights: tuple[tuple[FiniteFloat, ...], ...]
    """For each column: on the log of the value's level, then on its shape at each tier, then the same for the cost."""
    rising: bool
    """A dearer tier is never taken to earn less."""
    unearned: tuple[PositiveInt, ...] = ()
    """Except for these, which outcomes showed to earn nothing more."""


class CurvesFile(BaseModel, frozen=True, title="curves"):
    format: Literal["tidewise.curves"] = "tidewise.curves"
    version: Literal[1, 2] = 1
    """2 if it has a model, which a reader of version 1 would pass over."""
    tiers: tuple[str, ...] = Field(min_length=1)
    by: tuple[Feature, ...]
    overall: Curve
    groups: dict[str, Curve] = Field(max_length=MAX_GROUPS)
    """Keyed by `group_key`."""
    model: FeatureModel | None = None
    settings: tuple[dict[str, Any], ...] | None = None
    """What each tier stands for, if `profile` found them."""

    @model_validator(mode="after")
    def _one_entry_per_tier(self) -> Self:
        for key, curve in (("overall", self.overall), *self.groups.items()):
            if not len(curve.values) == len(curve.costs) == len(self.tiers):
                raise ValueError(f"the curve for {key!r} does not have one value and one cost per tier")
        if self.model:
            shape = 1 + sum(len(each.knots) + len(each.keys) for each in self.model.terms), 2 + 2 * len(self.tiers)
            if len(self.model.weights) != shape[0] or {*map(len, self.model.weights)} != {shape[1]}:
                raise ValueError(f"the model does not have {shape[0]} rows of {shape[1]} weights")
            if max(self.model.unearned, default=0) >= len(self.tiers):
                raise ValueError("the model names a tier that the file lacks")
        return self

    @classmethod
    def load(cls, path: Path) -> Self:
        return read_json(cls, path, MAX_BYTES)


def group_key(by: Sequence[Feature], group: object) -> str:
    """The key for one value, a tuple in the order of `by`, or a mapping by name. Raises if one is missing."""
    if len(by) == 1 and not isinstance(group, Mapping):
        return _part(by[0], group)
    if isinstance(group, Mapping):
        named = {str(name).casefold(): value for name, value in group.items()}
        return "\t".join(_part(feature, named[feature.name]) for feature in by)
    if not isinstance(group, tuple):
        raise TypeError(f"expected a tuple or mapping of {len(by)} features")
    return "\t".join(_part(feature, value) for feature, value in zip(by, group, strict=True))


def _part(feature: Feature, value: object) -> str:
    if feature.edges is None:
        return label(value)
    number = float(value)  # type: ignore[arg-type]
    return str(bisect_right(feature.edges, number)) if number == number else ""


def tier_label(tier: object, place: int) -> str:
    """A name that is the same in every process, which an object's address is not."""
    text = label(getattr(tier, "__name__", tier))
    return str(place) if " at 0x" in text or len(text) > 100 else text


def tier_key(name: str) -> str:
    """Tiers are few and typed by people, so their letter case does not tell them apart. Groups may be IDs."""
    return unicodedata.normalize("NFKC", name).casefold()


def feature_column(name: str) -> str:
    """Where a group's feature stands in the decision log, if the log or its readers have a use for that name."""
    return f"group.{name}" if name.strip().casefold() in LOG_COLUMNS else name


def label(value: object) -> str:
    """One spelling for a tier or a group, whether Python, a spreadsheet or a data frame wrote it."""
    if isinstance(value, tuple):
        return "|".join(map(label, value))
    text = unicodedata.normalize("NFC", str(value).strip())
    if text.endswith("0") and ("." in text or "," in text) and (whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", text)):
        return whole[1]
    return text.lower() if text in ("True", "False", "TRUE", "FALSE") else text
