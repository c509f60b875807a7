"""Choosing between a model's learner on NumPy and its twin on PyTorch, by the hardware and the precision."""

from tidewise.contracts.spec import Spec
from tidewise.train.learner import Learner
from tidewise.train.loop.precision import has_gpu
from tidewise.train.settings import NetworkSettings


def ranker(model: str, spec: Spec, settings: NetworkSettings, threads: int) -> Learner:
    if settings.bf16 or spec.more_labels or has_gpu():
        from tidewise.train.models.predictor import Predictor

        return Predictor(model, spec, settings, threads)
    from tidewise.train.models.direct.ranking import Ranker

    return Ranker(model, spec, settings, threads)


def retriever(model: str, spec: Spec, settings: NetworkSettings, threads: int) -> Learner:
    if settings.bf16 or has_gpu():
        from tidewise.train.models.towers import Retriever

        return Retriever(model, spec, settings, threads)
    from tidewise.train.models.direct.retrieval import TwoTowers

    return TwoTowers(model, spec, settings, threads)
