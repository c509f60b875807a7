"""Whether a run learns in bf16 or in float32. It is chosen once, and checkpoints carry the choice."""

from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from llvmlite import binding

from tidewise.contracts.checkpoint import Checkpoint
from tidewise.train.job import Job
from tidewise.train.recipes import recipe_of
from tidewise.train.settings import settings_of

GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
BF16_FROM_WEIGHTS = 250_000  # under this, much of a step is not matrix products, which are all that bf16 speeds up


def with_precision(job: Job, checkpoint: Checkpoint, say: Callable[[str], None]) -> Checkpoint:
    """The checkpoint to start from, with `bf16` true or false if its model has that setting."""
    if "bf16" not in recipe_of(job.model).takes:
        return checkpoint
    bf16 = settings_of(checkpoint.settings).bf16
    if bf16 is None:
        bf16, why = _default(job, checkpoint)
    else:
        why = "as set" if "bf16" in job.settings else "as in the checkpoint"
        if bf16 and not job.address and not has_bf16():
            why += "; this machine emulates it, and --set bf16=false would be faster"
    say(f"Precision: {'bf16' if bf16 else 'float32'}, {why}")
    return checkpoint.model_copy(update={"settings": {**checkpoint.settings, "bf16": bf16}})


def has_gpu() -> bool:
    """It loads PyTorch only where there is a GPU's driver."""
    if not any(Path(device).exists() for device in GPU_DEVICES):
        return False
    import torch

    return torch.cuda.is_available()


def has_bf16() -> bool:
    """In hardware. Emulated, it is slower than float32."""
    if has_gpu():
        import torch

        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    try:
        return bool(binding.get_host_cpu_features().get("avx512bf16"))
    except RuntimeError:  # LLVM cannot read every processor's features
        return False


def _default(job: Job, checkpoint: Checkpoint) -> tuple[bool, str]:
    if job.address:
        return False, "since a cluster's machines may lack bf16; --set bf16=true if they have it"
    if not has_bf16():
        return False, "since this machine lacks bf16"
    if not has_gpu() and _faster_on_numpy(job.model, checkpoint):
        return False, "since the network is too small to gain from bf16"
    return True, "since this machine has it; --set bf16=false for float32"


def _faster_on_numpy(model: str, checkpoint: Checkpoint) -> bool:
    """These models learn without PyTorch in float32, and need it for bf16."""
    if model not in ("fm", "deepfm", "dssm"):
        return False
    settings = settings_of(checkpoint.settings)
    width = settings.dim * (1 if model == "dssm" else checkpoint.spec.fields)
    return sum(inputs * outputs for inputs, outputs in pairwise([width, *settings.hidden])) < BF16_FROM_WEIGHTS
