"""Writing a small ONNX graph, node by node."""

from collections.abc import Sequence
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.model import INPUT

OPSET, IR_VERSION = 17, 8
ML_DOMAIN, ML_OPSET, ML_OPERATORS = "ai.onnx.ml", 3, {"TreeEnsembleRegressor"}


class Graph:
    """It starts from INPUT, of shape (rows, fields, dim)."""

    def __init__(self, fields: int, dim: int) -> None:
        self._model = _messages().ModelProto(ir_version=IR_VERSION, opset_import=[{"version": OPSET}])
        self._model.graph.name = "tidewise"
        _declare(self._model.graph.input, INPUT, fields, dim)

    @classmethod
    def continuing(cls, model: bytes) -> tuple["Graph", str]:
        """A graph that goes on from another's only output, and that output's name."""
        graph = cls(1, 1)
        graph._model.ParseFromString(model)
        return graph, graph._model.graph.output.pop().name

    def __call__(self, operator: str, *inputs: str | Array, **attributes: int | Sequence[int | float | str]) -> str:
        """Add a node, and return its output's name. An array, of float32 or int64, is a constant."""
        graph, names = self._model.graph, []
        for each in inputs:
            if not isinstance(each, str):
                kind = {"float32": "FLOAT", "int64": "INT64"}[each.dtype.name]
                stored = {"dims": each.shape, "data_type": getattr(_messages().TensorProto, kind)}
                each = graph.initializer.add(name=f"c{len(graph.initializer)}", raw_data=each.tobytes(), **stored).name
            names.append(each)
        name = f"{operator}{len(graph.node)}"
        settings = [{"name": key, **_attribute(value)} for key, value in attributes.items()]
        node = graph.node.add(name=name, op_type=operator, input=names, output=[name], attribute=settings)
        if operator in ML_OPERATORS:
            node.domain = self._model.opset_import.add(domain=ML_DOMAIN, version=ML_OPSET).domain
        return name

    def reshaped(self, source: str, *shape: int) -> str:
        return self("Reshape", source, np.array([-1, *shape], np.int64))

    def affine(self, source: str, factor: float, offset: float = 0.0) -> str:
        scaled = source if factor == 1 else self("Mul", source, np.array(factor, np.float32))
        return self("Add", scaled, np.array(offset, np.float32)) if offset else scaled

    def output(self, name: str, source: str, *shape: int) -> None:
        """`shape` is that of one row's."""
        self._model.graph.node.add(name=name, op_type="Identity", input=[source], output=[name])
        _declare(self._model.graph.output, name, *shape)

    def __bytes__(self) -> bytes:
        return bytes(self._model.SerializeToString())


def _attribute(value: int | Sequence[Any]) -> dict[str, Any]:
    if isinstance(value, int):
        return {"type": "INT", "i": value}
    if isinstance(value[0], str):
        return {"type": "STRINGS", "strings": [each.encode() for each in value]}
    return {"type": "INTS", "ints": value} if isinstance(value[0], int) else {"type": "FLOATS", "floats": value}


def _declare(values: Any, name: str, *shape: int) -> None:
    sizes = [{"dim_param": "rows"}, *({"dim_value": size} for size in shape)]
    values.add(name=name, type={"tensor_type": {"elem_type": _messages().TensorProto.FLOAT, "shape": {"dim": sizes}}})


@cache
def _messages() -> Any:
    """ONNX's protocol buffers alone. The package around them takes a second to import."""
    package: Any = find_spec("onnx")
    if package is None:
        raise ModuleNotFoundError("No module named 'onnx'", name="onnx")
    spec: Any = PathFinder.find_spec("onnx_ml_pb2", package.submodule_search_locations)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module
