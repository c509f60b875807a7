"""What every model offers the trainer, the models that come with Tidewise, and their settings."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.spec import Spec
from tidewise.features.pooling import Tokens
from tidewise.train.distributed.group import Group
from tidewise.train.specs import adapting

TABLE = ("dim", "optimizer", "lr", "damping", "l1", "l2", "scale", "admit_after", "max_bytes", "half", "seed")
STREAMED, DENSE = (*TABLE, "batch"), ("dense_lr", "bf16")
BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8  # Adam's, for the dense part of every model


class Batch(NamedTuple):
    """One worker's rows of a step. There may be none."""

    tokens: Tokens
    keys: Array  # the different ones
    places: Array  # of each token among them
    labels: Array  # from 0 to 1


class Learner(Protocol):
    """The dense part of a model. `fields` are float32 (rows, fields, dim), and a loss is the sum over the rows."""

    def step(self, fields: Array, batch: Batch, group: Group) -> tuple[float, Array]:
        """Learn, with the rest of the group. Returns the loss before that, and its gradient for `fields`."""

    def loss(self, fields: Array, batch: Batch) -> float: ...

    def scores(self, fields: Array) -> Array: ...

    def state(self) -> Mapping[str, Array]:
        """All that `restore` needs, the optimizer included."""

    def restore(self, state: Mapping[str, Array]) -> None: ...

    def graph(self) -> bytes:
        """`scores` in ONNX, as `contracts.model` describes it."""


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Gradients are sums over a batch, so `damping`, `l1` and `l2` mean the same at any batch size."""

    dim: int = Field(default=16, ge=1, le=4096)
    optimizer: Literal["sgd", "adagrad", "adam", "ftrl"] = "adagrad"
    lr: PositiveFloat = 0.1
    damping: PositiveFloat = 1.0
    l1: float = Field(default=0.0, ge=0)
    l2: float = Field(default=0.0, ge=0)
    scale: float = Field(default=0.01, ge=0)
    admit_after: int = Field(default=1, ge=1, le=255)
    max_bytes: PositiveInt | None = None
    half: bool = False
    seed: int = Field(default=0, ge=0, lt=2**32)
    batch: int = Field(default=2048, ge=1, le=2**17)
    """Rows of a step, over all workers."""
    hidden: tuple[PositiveInt, ...] = Field(default=(128, 64), min_length=1, max_length=16)
    dense_lr: PositiveFloat = 0.001
    bf16: bool | None = None
    """Left out, `precision.with_precision` chooses when a run starts."""

    leaves: int = Field(default=31, ge=2, le=4096)
    min_leaf: PositiveInt = 20
    feature_share: float = Field(default=0.5, gt=0, le=1)
    row_share: float = Field(default=1.0, gt=0, le=1)

    width: int = Field(default=64, ge=1, le=16_384)
    layers: int = Field(default=2, ge=1, le=256)
    heads: int = Field(default=4, ge=1, le=256)

    directed: bool = True
    alpha: float = Field(default=0.85, gt=0, le=0.999)
    walk: int = Field(default=20, ge=2, le=1000)
    window: int = Field(default=5, ge=1, le=100)
    fanout: tuple[PositiveInt, ...] = Field(default=(10, 10), min_length=1, max_length=4)
    dropout: float = Field(default=0.7, ge=0, lt=1)

    mesh: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """Data, tensor and pipeline parallelism. It has a flag of its own."""

    def table(self) -> dict[str, Any]:
        return self.model_dump(include=set(TABLE))


class Recipe(NamedTuple):
    learner: str  # MODULE:CLASS, made with (model, spec, settings, threads); named, so that `lr` loads no PyTorch
    defaults: Mapping[str, Any]
    when_small: Mapping[str, Any] = {}  # a small log gets many passes, so its rare IDs must move less in each
    towers: bool = False  # it learns from pairs of a user and an item, and needs no label
    takes: tuple[str, ...] = (*STREAMED, "hidden", *DENSE)  # the settings that mean anything to it
    adapted: Callable[[Spec, bool], Spec] = adapting.unchanged  # given whether the spec was inferred
    fit: str = "tidewise.train.runners.fitting:fit"  # a model that does not learn from a stream of batches has its own


RANKER = Recipe("tidewise.train.models.dense:Classifier", {}, {"lr": 0.03, "damping": 5, "l2": 0.3})
LINEAR = Recipe(
    "tidewise.train.models.linear:Linear",
    {"dim": 1, "scale": 0.0, "batch": 1024},
    {"lr": 0.1, "damping": 10},
    takes=STREAMED,
    adapted=adapting.with_intercept,
)
MODELS = {
    "lr": LINEAR,
    "svm": LINEAR._replace(
        learner="tidewise.train.models.svm:Svm",
        defaults={**LINEAR.defaults, "lr": 0.04, "damping": 4},
        when_small={"lr": 0.06, "damping": 100},
    ),
    "fm": RANKER._replace(learner="tidewise.train.models.backends:ranker"),
    "deepfm": RANKER._replace(learner="tidewise.train.models.backends:ranker"),
    "dcn": RANKER,
    "dssm": Recipe(
        "tidewise.train.models.backends:retriever",
        {"dim": 64, "scale": 0.1, "lr": 0.1, "damping": 0.1, "hidden": (128,), "dense_lr": 0.002},
        towers=True,
    ),
    "transformer": Recipe(
        "tidewise.train.models.mesh.learner:MeshLearner",
        {"scale": 0.1, "batch": 256, "dense_lr": 0.002},
        {"damping": 5, "l2": 0.1},
        takes=(*STREAMED, *DENSE, "width", "layers", "heads", "mesh"),
        adapted=adapting.with_histories,
        fit="tidewise.train.models.mesh.fitting:fit",
    ),
    "gbdt": Recipe(
        "",
        {"lr": 0.1},
        {"lr": 0.05, "leaves": 15},
        takes=("lr", "leaves", "min_leaf", "feature_share", "row_share", "l2", "seed"),
        adapted=adapting.for_trees,
        fit="tidewise.train.models.trees.boosting:fit",
    ),
    "pagerank": Recipe(
        "", {}, towers=True, takes=("alpha", "directed"), fit="tidewise.train.models.nodes.pagerank:fit"
    ),
    "deepwalk": Recipe(
        "",
        {"dim": 64, "scale": 0.1, "lr": 0.2, "batch": 256},
        towers=True,
        takes=("dim", "lr", "damping", "l2", "scale", "half", "seed", "batch", "walk", "window"),
        fit="tidewise.train.models.nodes.fitting:fit",
    ),
    "graphsage": Recipe(
        "",
        {"dim": 64, "optimizer": "adam", "lr": 0.01, "damping": 1e-8, "l2": 5e-4, "dense_lr": 0.01, "batch": 512},
        towers=True,
        takes=("dim", "lr", "l2", "scale", "seed", "batch", "dense_lr", "fanout", "dropout"),
        fit="tidewise.train.models.nodes.fitting:fit",
    ),
}


def recipe_of(model: str) -> Recipe:
    if model not in MODELS and ":" not in model:
        raise InputError(f"the model is {model!r}; expected one of {', '.join(MODELS)}, or FILE.py:CLASS for your own")
    return MODELS.get(model, RANKER)


def settings_of(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        why = f"the settings are {', '.join(Settings.model_fields)}" if "extra" in first["type"] else first["msg"]
        raise InputError(f"--set {first['loc'][0]}={first['input']}: {why}") from error


def learner_of(model: str, spec: Spec, settings: Settings, threads: int) -> Learner:
    learner: Learner = named(recipe_of(model).learner)(model, spec, settings, threads)
    return learner


def named(path: str) -> Any:
    module, name = path.split(":")
    return getattr(import_module(module), name)
