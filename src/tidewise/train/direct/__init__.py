"""`fm`, `deepfm` and `dssm` with their gradients written out, on NumPy's BLAS and a few kernels.

On a CPU that is faster than PyTorch, and starts seconds sooner. Each has a twin in PyTorch, for hardware that only
PyTorch can use. Twins have the same state, so either goes on from the other's checkpoint.
"""

from itertools import pairwise
from pathlib import Path

from llvmlite import binding

from tidewise.contracts.spec import Spec
from tidewise.train.models import Learner, Settings

GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
BF16_FROM_WEIGHTS = 250_000  # under this, much of a step is not matrix products, which are all that bf16 speeds up


def ranker(model: str, spec: Spec, settings: Settings, threads: int) -> Learner:
    if _needs_pytorch(settings, spec.fields * settings.dim):
        from tidewise.train.dense import Classifier

        return Classifier(model, spec, settings, threads)
    from tidewise.train.direct.ranking import Ranker

    return Ranker(model, spec, settings, threads)


def retriever(model: str, spec: Spec, settings: Settings, threads: int) -> Learner:
    if _needs_pytorch(settings, settings.dim):
        from tidewise.train.towers import Retriever

        return Retriever(model, spec, settings, threads)
    from tidewise.train.direct.retrieval import TwoTowers

    return TwoTowers(spec, settings, threads)


def _needs_pytorch(settings: Settings, width: int) -> bool:
    wide = sum(inputs * outputs for inputs, outputs in pairwise([width, *settings.hidden])) >= BF16_FROM_WEIGHTS
    if settings.bf16 or (settings.bf16 is None and wide and binding.get_host_cpu_features().get("avx512bf16")):
        return True
    if any(Path(device).exists() for device in GPU_DEVICES):
        import torch

        return torch.cuda.is_available()
    return False
