"""From PyTorch to an ONNX graph that takes inputs of any size."""

import numpy as np
from torch import nn

from tidewise.contracts.images import PICTURES
from tidewise.train.export import tracing

TOLERANCE = 1e-3
TRACED_SHAPE, CHECKED_SHAPE = (1, 96, 128), (2, 160, 64)


def graph_of(module: nn.Module, *outputs: str, takes: str = PICTURES, channels: int = 3) -> bytes:
    """`module` returns a tuple. The graph must agree with it on another size than it was traced at."""
    module, random = module.cpu().eval(), np.random.default_rng(0)
    traced, checked = (
        random.integers(256, size=(*shape, 3), dtype=np.uint8)
        if takes == PICTURES
        else random.random((shape[0], shape[1] // 16, shape[2] // 16, channels), np.float32)
        for shape in (TRACED_SHAPE, CHECKED_SHAPE)
    )
    signature = tracing.Signature(takes, {0: "batch", 1: "height", 2: "width"}, outputs)
    return tracing.graph_of(module, signature, traced, checked, TOLERANCE)
