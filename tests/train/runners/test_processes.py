import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.train.logs import clicks, predicted, write
from tidewise.lab.servers import free_port

ROOT = Path(__file__).parents[3]
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execvp(sys.argv[1], sys.argv[1:])
"""


def namespace():
    """What runs a command in a network namespace that has only loopback; nothing, if the system allows none."""
    prefix = ["unshare", "--map-root-user", "--net", sys.executable, "-c", RAISE_LOOPBACK]
    allowed = shutil.which("unshare") and not subprocess.run([*prefix, "true"], capture_output=True).returncode
    return prefix if allowed else []


def isolated(*command):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": paths, "MASTER_PORT": str(free_port())}
    ended = subprocess.run(
        [*namespace(), *map(str, command)], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def test_on_ray():
    assert "2 passed" in isolated(sys.executable, "-m", "pytest", "--tb=short", "tests/train/runners/ray_cases.py")


def test_listeners_are_closed_by_default():
    if not namespace():
        pytest.skip("needs a private network namespace, from unshare")
    assert "5 passed" in isolated(sys.executable, "-m", "pytest", "--tb=short", "tests/train/runners/listener_cases.py")


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_under_a_launcher_two_workers_equal_one(launcher, tidewise, tmp_path):
    if launcher == "torchrun":
        start = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", free_port()]
    elif shutil.which("orterun") or shutil.which("ompi_info"):
        start = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, sys.executable]
    else:
        pytest.skip("needs Open MPI's mpirun on PATH")
    # Each pass ends on a step of one row, which leaves the second worker with none.
    data, flags = write(tmp_path / "log.csv", clicks(641)), ("--epochs", 2, "--holdout", 0, "--json")
    model = "fm" if launcher == "torchrun" else "lr"
    flags += ("--set", "bf16=false") if model == "fm" else ()
    out = isolated(*start, "-m", "tidewise", "train", model, data, "--out", tmp_path / "two", *flags)
    tidewise("train", model, data, "--out", tmp_path / "one", *flags)
    assert json.loads(out)["rows"] == 1282 and len(list(tmp_path.glob("two/checkpoints/00000002/table-*"))) == 2
    np.testing.assert_allclose(*(predicted(tidewise, tmp_path / name, data) for name in ("one", "two")), atol=1e-5)


@pytest.mark.skipif("TIDEWISE_TEST_KERAS" not in os.environ, reason="needs TensorFlow, and TIDEWISE_TEST_KERAS=1")
def test_the_keras_example_learns():
    assert float(isolated(sys.executable, "examples/keras_client.py").split()[-1]) < 0.2
