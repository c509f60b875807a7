"""`fm`, `deepfm` and `dssm` with their gradients written out, on NumPy's BLAS and a few kernels.

On a CPU that is faster than PyTorch, and starts seconds sooner. Each has a twin in PyTorch, for hardware that only
PyTorch can use. Twins have the same state, so either goes on from the other's checkpoint.
"""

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
