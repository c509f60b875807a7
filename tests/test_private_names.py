"""The names of libraries that are not public, and that Tidewise cannot do without."""

import ast
import inspect
from pathlib import Path

import numpy as np
import pytest

import tidewise
from tidewise._compiled import inlined

LIBRARIES = {"flwr", "lightgbm", "numba", "optuna", "ray", "torch", "uvicorn"}
PACKAGE = Path(tidewise.__file__).parent


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_ray_still_reads_what_is_set():
    from ray._private import ray_constants, services
    from ray.scripts import scripts

    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "address" in inspect.signature(services.get_node_ip_address).parameters
    assert all(name in inspect.getsource(scripts) for name in ("ENABLE_RAY_CLUSTER", "services.get_node_ip_address"))


def test_pytorch_still_names_groups_by_a_count():
    from torch.distributed import distributed_c10d

    assert isinstance(distributed_c10d._world.group_count, int)
    assert "_world.group_count" in inspect.getsource(distributed_c10d._process_group_name)


def test_numba_still_leaves_out_the_counting_of_references():
    first = inlined(lambda values: values[1:][0])
    assert first(np.arange(3)) == 1
    assert "NRT_incref" not in first.inspect_llvm(first.signatures[0]).partition("cpython")[0]


def library_names(file):
    nodes, imported = list(ast.walk(ast.parse(file.read_text()))), set(LIBRARIES)
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in LIBRARIES:
            imported |= {each.asname or each.name for each in node.names}
            yield from (f"{node.module}.{each.name}" for each in node.names)
    for node in nodes:
        if isinstance(node, ast.Attribute) and (root := ast.unparse(node).partition(".")[0]) in imported:
            yield f"{root}.{node.attr}"


def test_no_other_module_uses_one():
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "_private_names.py"]
    assert not [name for file in files for name in library_names(file) if "._" in name.replace(".__", "")]
