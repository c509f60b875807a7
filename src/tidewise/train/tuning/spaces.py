"""The settings that are searched for each model, and their ranges."""

from collections.abc import Iterable, Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from tidewise._errors import InputError
from tidewise.train.dispatch import check_settings
from tidewise.train.settings import Settings, settings_of

EPOCHS = "epochs"
LISTS = ("hidden", "fanout")
TABLE = {"lr": "0.005..0.5", "damping": "0.1..300", "l2": "0.001..10"}
FM = {**TABLE, "dim": "4/8/16/32/64"}
DEEP = {**FM, "hidden": "32/64,32/128,64/256,128", "dense_lr": "0.0001..0.01"}
SPACES = {
    "lr": TABLE,
    "svm": TABLE,
    "fm": FM,
    "deepfm": DEEP,
    "dcn": DEEP,
    "mmoe": {**DEEP, "experts": "1/2/4/8"},
    "esmm": DEEP,
    "dssm": {
        "lr": "0.02..0.5",
        "damping": "0.01..10",
        "dim": "16/32/64/128",
        "hidden": "32/128/256",
        "dense_lr": "0.0002..0.01",
    },
    "transformer": {**TABLE, "dim": "8/16/32", "width": "16/32/64/128", "layers": "1..3", "dense_lr": "0.0002..0.005"},
    "gbdt": {
        "lr": "0.02..0.3",
        "leaves": "4..255",
        "min_leaf": "5..300",
        "feature_share": "0.1..1",
        "row_share": "0.5..1",
        "l2": "0.01..100",
    },
    "deepwalk": {"lr": "0.03..1", "dim": "16/32/64/128", "walk": "5..40", "window": "1..10"},
    "graphsage": {
        "lr": "0.002..0.05",
        "dim": "16/32/64/128",
        "l2": "0.000001..0.003",
        "dropout": "0..0.9",
        "dense_lr": "0.001..0.03",
    },
}
CHEAP_TREES = {EPOCHS: "5..1000"}  # on a frontier, fewer trees are the first way to save


def space_of(model: str, pinned: Iterable[str], varied: Mapping[str, str], frontier: bool) -> dict[str, str]:
    check_settings(model, *varied)
    if model == "pagerank":
        raise InputError("pagerank has one right answer, so there is nothing to tune")
    for name in set(varied) & set(pinned):
        raise InputError(f"{name} is in both --set and --vary")
    usual = {**SPACES.get(model, FM), **(CHEAP_TREES if frontier and model == "gbdt" else {})}
    space = {name: text for name, text in usual.items() if name not in pinned} | dict(varied)
    if not space:
        raise InputError("--set leaves nothing to tune; name a range with --vary")
    for name, text in space.items():
        distribution(name, text)
    return space


def named_range(text: str) -> tuple[str, str]:
    name, equals, values = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--vary is {text!r}; expected NAME=LOW..HIGH or NAME=A/B/C, such as lr=0.01..0.3")
    return name, values


def distribution(name: str, text: str) -> BaseDistribution:
    """`LOW..HIGH`, searched by ratios unless it starts at 0; or choices, with slashes between them."""
    low, dots, high = text.partition("..")
    values = [value_of(name, each.strip()) for each in ((low, high) if dots else text.split("/"))]
    if not dots:
        return CategoricalDistribution(list(dict.fromkeys(map(spelt, values))))
    if type(values[0]) not in (int, float) or values[0] >= values[1]:
        raise InputError(f"--vary {name}={text}: expected LOW..HIGH, of rising numbers, or choices such as 8/16/32")
    return (IntDistribution if isinstance(values[0], int) else FloatDistribution)(
        values[0], values[1], log=values[0] > 0
    )


def value_of(name: str, given: Any) -> Any:
    if name == EPOCHS:
        return int(given)
    return getattr(settings_of({name: str(given).split(",") if name in LISTS else given}), name)


def spelt(value: Any) -> Any:
    """As `--set` takes it."""
    return ",".join(map(str, value)) if isinstance(value, tuple) else value


def nearest(space: Mapping[str, BaseDistribution], settings: Settings) -> dict[str, Any]:
    """The point of the space that comes closest to those settings. A choice that is not on offer is left open."""
    point = {}
    for name, each in space.items():
        value = spelt(getattr(settings, name, None))
        if isinstance(each, FloatDistribution | IntDistribution):
            point[name] = each.high if value is None else min(max(value, each.low), each.high)
        elif isinstance(each, CategoricalDistribution) and value in each.choices:
            point[name] = value
    return point
