"""From PyTorch to an ONNX graph that takes inputs of any size."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn

from tidewise._errors import InputError
from tidewise.contracts.images import PICTURES
from tidewise.scoring.scorer import session

TOLERANCE = 1e-3  # of an output's largest value
TRACED_SHAPE, CHECKED_SHAPE = (1, 96, 128), (2, 160, 64)


@torch.no_grad()
def graph_of(module: nn.Module, *outputs: str, takes: str = PICTURES, channels: int = 3) -> bytes:
    """`module` returns a tuple. The graph must agree with it on another size than it was traced at."""
    module, random = module.cpu().eval(), np.random.default_rng(0)
    traced, checked = (
        random.integers(256, size=(*shape, 3), dtype=np.uint8)
        if takes == PICTURES
        else random.random((shape[0], shape[1] // 16, shape[2] // 16, channels), np.float32)
        for shape in (TRACED_SHAPE, CHECKED_SHAPE)
    )
    file: Any = io.BytesIO()
    options: dict[str, Any] = {"input_names": [takes], "output_names": list(outputs), "opset_version": 17}
    options["dynamic_axes"] = {takes: {0: "batch", 1: "height", 2: "width"}}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module, (torch.from_numpy(traced),), file, dynamo=False, **options)
        theirs = session(file.getvalue()).run(None, {takes: checked})
        for name, ours, exported in zip(outputs, module(torch.from_numpy(checked)), theirs, strict=True):
            if not np.abs(ours.numpy() - exported).max() <= TOLERANCE * ours.abs().max():
                raise ValueError(f"its {name} differ there")
    except Exception as error:  # the exporter raises many kinds
        raise InputError(f"the model cannot be exported to ONNX: {str(error).strip().splitlines()[0]}") from error
    return bytes(file.getvalue())
