"""A spec, worked out from a sample of a log's rows."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import ValidationError

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.curves import label as spelt
from tidewise.contracts.spec import LIST_SEPARATOR, Feature, Label, Spec, Tower
from tidewise.data.cells import times
from tidewise.data.cells.numbers import is_doubtful, number
from tidewise.data.stream.blocks import Block, Source
from tidewise.data.stream.sampling import Sample
from tidewise.train.specs.labels import OneClassError as OneClassError
from tidewise.train.specs.labels import infer_label as infer_label

LABELS = ("label", "click", "clicked", "is_click", "y", "target", "class", "converted")
USERS = ("user", "user_id", "userid", "household", "household_id", "customer", "customer_id", "query")
ITEMS = ("item", "item_id", "itemid", "product", "product_id", "movie_id", "movieid", "ad_id", "document", "title")
BUCKETS, SPARSE_FIELDS = 16, 16
JAGGED = 2.5  # the mean chi-square between neighbours' counts, which chance alone puts at 1
MOSTLY = 0.95  # of a column's cells must be of a kind for the rest to be faults
NAMES_AN_ID = re.compile(r"(?i:(^|[\W_])(id|ids|key|code|zip|hash)$)|[a-z]I[dD]$")
NAMES_A_ROW = re.compile(r"(?i)(id|index|row|row_?id|unnamed: 0)$")
NAMES_A_TIME = re.compile(r"(?i)(^|[\W_])(time|timestamp|ts|date|datetime|day|hour|at)($|[\W_])")
COMPACT_TIMES = ("%Y%m%d", "%y%m%d%H")
UNIX_TIMES = 6e8, 4e9  # 1989 to 2096


def column_named(block: Block | Source, given: str | None, usual: Sequence[str], flag: str) -> str:
    """As the file spells it."""
    source = block.source if isinstance(block, Block) else block
    found = given.strip().casefold() if given else next((name for name in usual if name in source.places), None)
    if found is None:
        names = ", ".join(repr(name[:40]) for name in source.layout.names[:30])
        raise InputError(f"{source.path} has no column {usual[0]!r}; choose one with {flag}, from {names}")
    return source.layout.names[source.place_of(found)].strip()


def infer_spec(rows: Sample | Block, label: Label | None, pair: tuple[str, str] | None = None) -> Spec:
    """`pair` names the user's and the item's columns. Another column joins the tower whose column settles it."""
    sample = rows if isinstance(rows, Sample) else Sample([rows])
    source = sample.source
    assert source is not None
    if source.layout.kind == "libsvm":
        return Spec(label=label, features=(Feature(name="features", kind="sparse", fields=SPARSE_FIELDS),))
    names = [
        name.strip() for name in source.layout.names if name.strip() and (not label or name.strip() != label.column)
    ]
    aligned, features = sample.aligned() if pair else {}, []
    for name in names:
        tower = _tower(name, aligned, pair) if pair else None
        if tower or not pair:
            texts, leading = sample.filled(name.casefold()), name in (pair or ())
            if leading or not (NAMES_A_ROW.match(name) and len(set(texts)) == min(sample.rows, sample.most)):
                features += [
                    Feature(**each, tower=tower) for each in _features(name, texts, sample.decimal_mark, leading)
                ]
    sample.require(feature.source for feature in features)
    if not features:
        raise InputError(f"{source.path} has no column to learn from, besides the label")
    try:
        return Spec(label=label, features=tuple(features))
    except ValidationError as error:
        raise InputError(f"{source.path}: {error.errors()[0]['msg']}; choose the features with --spec") from error


def _tower(name: str, texts: dict[str, list[str]], pair: tuple[str, str]) -> Tower | None:
    if name in pair:
        return "user" if name == pair[0] else "item"
    own = texts[name.casefold()]
    if len(set(own)) == 1:
        return None
    for tower, leader in (("item", texts[pair[1].casefold()]), ("user", texts[pair[0].casefold()])):
        repeats = len(leader) - len(set(leader))
        clashes = len(set(zip(leader, own, strict=True))) - len(set(leader))
        if name.casefold().startswith(f"{tower}_") or clashes < (1 - MOSTLY) * repeats:
            return "item" if tower == "item" else "user"
    return None


def _features(name: str, texts: list[str], mark: str | None, leading: bool) -> Iterator[dict[str, Any]]:
    """The user's or the item's own column, which is `leading`, is never a number."""
    counts, filled = Counter(texts), len(texts)
    values = {} if leading or NAMES_AN_ID.search(name) else _numbers(counts, mark)
    whole = all(value.is_integer() for value in values.values())
    numeric = sum(counts[text] for text in values) >= max(filled * (1 if whole and len(counts) < 50 else MOSTLY), 1)
    if not leading and (time := _time(name, counts, values if numeric else None)) is not None:
        for part in ("hour", "weekday"):
            yield {"name": f"{name} {part}", "kind": "time", "column": name, "part": part, **time}
    elif numeric:
        numbers = np.repeat(list(values.values()), [counts[text] for text in values]).astype(np.float32)
        yield from _numeric(name, numbers, whole)
    elif separator := _separator(counts):
        yield {"name": name, "kind": "ids", "separator": "|" if separator == LIST_SEPARATOR else separator}
    elif 2 * sum(count for text, count in counts.items() if " " in text) > filled and len(counts) > min(
        filled / 10, 100
    ):
        yield {"name": name, "kind": "text"}
    else:
        yield {"name": name, "kind": "id"}


def _numeric(name: str, numbers: Array, whole: bool) -> Iterator[dict[str, Any]]:
    """Whole numbers that repeat are IDs. They are amounts too if neighbours are about as common as each other."""
    different, counts = np.unique(numbers, return_counts=True)
    coded = whole and len(different) <= max(len(numbers) / 4, 2)
    if coded:
        yield {"name": name, "kind": "id"}
    jumps = np.minimum(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]), 4 * JAGGED)
    if coded and (len(different) <= BUCKETS or jumps.mean() > JAGGED):
        return
    low, center, high = np.quantile(numbers.astype(float), [0.16, 0.5, 0.84])
    scale = (high - low) / 2 or numbers.astype(float).std() or 1.0
    named = {"name": f"{name} number", "column": name} if coded else {"name": name}
    yield {**named, "kind": "number", "center": float(f"{center:.7g}"), "scale": float(f"{scale:.4g}")}
    bounds = np.unique(np.quantile(numbers, np.arange(1, BUCKETS) / BUCKETS, method="higher"))
    yield {"name": f"{name} buckets", "kind": "buckets", "column": name, "bounds": [float(str(b)) for b in bounds]}


def _numbers(counts: Counter[str], mark: str | None) -> dict[str, float]:
    """A doubtful cell counts as a number here, so that it is refused later, with its line."""
    if mark != ",":
        with suppress(pa.ArrowInvalid):  # all are plain, as a rule
            plain = pa.array(list(counts), pa.string()).cast(pa.float64()).to_numpy()
            if (np.abs(plain) < 1e38).all():
                return dict(zip(counts, plain.tolist(), strict=True))
    values, failures = {}, 0
    for text in counts:
        try:
            if abs(value := number(text, mark or ("." if is_doubtful(text) else None))) < 1e38:
                values[text] = value
        except ValueError:
            if (failures := failures + counts[text]) > (1 - MOSTLY) * counts.total():
                return {}
    return values


def _time(name: str, counts: Counter[str], values: dict[str, float] | None) -> dict[str, str] | None:
    """A time feature's own settings, if the column holds times."""
    texts = [spelt(text) for text in list(counts)[:50]]
    if values is None:
        dated = [text for text in texts if not text.isdigit() and re.search(r"\d[-/. ]\w+[-/., ]+\d", text)]
        read = sum(times.plain_seconds(text) is not None or bool(times.time_formats([text])) for text in dated)
        return {} if texts and read >= 0.9 * len(texts) else None
    if not NAMES_A_TIME.search(name):
        return None
    for layout in COMPACT_TIMES:
        stamps = [times.seconds(text, layout) if len(text) == 8 else None for text in texts]
        if all(stamp and UNIX_TIMES[0] < stamp < UNIX_TIMES[1] for stamp in stamps):
            return {"format": layout}
    return {} if all(UNIX_TIMES[0] < (times.plain_seconds(text) or 0) < UNIX_TIMES[1] for text in texts) else None


def _separator(counts: Counter[str]) -> str | None:
    """What stands between a list's members. Prose has commas and spaces too, but its words have no digits."""
    for separator in (LIST_SEPARATOR, "|", ";", ",", " "):
        lists = [text for text in counts if separator in text]
        if lists and (separator == LIST_SEPARATOR or 20 * sum(map(counts.__getitem__, lists)) > counts.total()):
            members = [member.strip() for text in lists[:500] for member in text.split(separator)]
            spaced, coded = (
                sum(bool(re.search(sign, each)) for each in members) / len(members) for sign in (" ", r"\d")
            )
            if separator in (LIST_SEPARATOR, "|") or (coded > 0.9 if separator == " " else spaced < 0.2):
                return separator
    return None
