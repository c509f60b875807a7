"""From a PyTorch module to an ONNX graph that is checked against it."""

import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT
from tidewise.scoring.scorer import session
from tidewise.train.export.graphs import OPSET

FIELDS_TOLERANCE = 2e-5


class Signature(NamedTuple):
    takes: str
    axes: Mapping[int, str]  # of the input, whose sizes may vary
    outputs: Sequence[str]


@torch.no_grad()
def graph_of(module: nn.Module, signature: Signature, example: Array, probe: Array, tolerance: float) -> bytes:
    """By tracing on `example`, which is seconds faster, or else by `torch.export`. `module` returns a tuple.

    On `probe`, which has other sizes, an output may be off by `tolerance`, or by that share of its largest value.
    """
    device = next((each.device for each in (*module.parameters(), *module.buffers())), None)
    wanted, faults = [each.cpu().numpy() for each in module.eval()(torch.as_tensor(probe, device=device))], []
    for export in (_traced, _exported):
        try:
            with warnings.catch_warnings(action="ignore"):
                graph = export(module, signature, torch.as_tensor(example, device=device))
            given = session(graph).run(None, {signature.takes: probe})
            for name, ours, theirs in zip(signature.outputs, wanted, given, strict=True):
                if not (error := np.abs(ours - theirs).max()) <= tolerance * max(np.abs(ours).max(), 1):
                    raise ValueError(f"its {name} there differs by {error:.2g}")
            return graph
        except Exception as error:  # the exporters raise many kinds
            faults.append(error)
    why = "; ".join(dict.fromkeys(str(each).strip().partition("\n")[0] for each in faults))
    raise InputError(f"the model cannot be exported to ONNX: {why}") from faults[-1]


def graph_of_fields(module: nn.Module, shape: tuple[int, int], outputs: Sequence[str]) -> bytes:
    """For a module that takes (rows, fields, dim)."""
    probe = np.random.default_rng(0).normal(0, 0.1, (7, *shape)).astype(np.float32)
    return graph_of(module, Signature(INPUT, {0: "rows"}, outputs), probe[:3], probe, FIELDS_TOLERANCE)


def _traced(module: nn.Module, signature: Signature, example: Tensor) -> bytes:
    file: Any = io.BytesIO()
    axes = {signature.takes: dict(signature.axes)} | {name: {0: signature.axes[0]} for name in signature.outputs}
    torch.onnx.export(
        module, (example,), file, dynamo=False, dynamic_axes=axes, opset_version=OPSET, **_names(signature)
    )
    return bytes(file.getvalue())


def _exported(module: nn.Module, signature: Signature, example: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = ({axis: torch.export.Dim(name) for axis, name in signature.axes.items()},)
    program: Any = torch.onnx.export(
        module, (example,), dynamo=True, dynamic_shapes=shapes, verbose=False, **_names(signature)
    )
    return bytes(program.model_proto.SerializeToString())


def _names(signature: Signature) -> dict[str, Any]:
    return {"input_names": [signature.takes], "output_names": list(signature.outputs)}
