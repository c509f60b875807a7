"""Choosing between a model's learner on NumPy and its twin on PyTorch, by the hardware and the precision."""

from tidewise.contracts.spec import Spec
from tidewise.train.models import Learner, Settings
from tidewise.train.precision import has_gpu


def ranker(model: str, spec: Spec, settings: Settings, threads: int) -> Learner:
    if settings.bf16 or has_gpu():
        from tidewise.train.dense import Classifier

        return Classifier(model, spec, settings, threads)
    from tidewise.train.direct.ranking import Ranker

    return Ranker(model, spec, settings, threads)


def retriever(model: str, spec: Spec, settings: Settings, threads: int) -> Learner:
    if settings.bf16 or has_gpu():
        from tidewise.train.towers import Retriever

        return Retriever(model, spec, settings, threads)
    from tidewise.train.direct.retrieval import TwoTowers

    return TwoTowers(spec, settings, threads)
