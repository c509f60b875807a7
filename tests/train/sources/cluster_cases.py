"""A cluster whose processes share no disk. `test_stores.py` runs these where the only network is loopback."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from testbed.ray_cluster import local_cluster
from tests.train.logs import clicks, predicted, write


@pytest.fixture
def address(store, tmp_path):
    """Each of its workers and shards finds an empty disk of its own where the mirrors are."""
    (disk := Path(os.environ["XDG_CACHE_HOME"])).mkdir()
    python = tmp_path / "python"
    mounting = shlex.quote(f'mount -t tmpfs none {disk} && exec {sys.executable} "$@"')
    python.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {mounting} python "$@"\n')
    python.chmod(0o755)
    with local_cluster(runtime_env={"py_executable": str(python)}) as (found, _):
        import ray

        (disk / "here").touch()
        assert not ray.get(ray.remote(lambda: (disk / "here").exists()).remote())
        yield found


def test_training_and_resuming_give_what_one_process_gives(tidewise, store, address, tmp_path):
    store.put("log.csv", write(tmp_path / "log.csv", clicks(900)).read_bytes())
    for model, flags in (("lr", ["--workers", 2, "--shards", 2]), ("gbdt", [])):
        for epochs in (1, 2):
            out, more = f"{store.url}/{model}", ["--resume", "--epochs", epochs]
            status, _, error = tidewise(
                "train", model, f"{store.url}/log.csv", "--out", out, *more, *flags, "--address", address
            )
            assert status == 0 and ("Going on" in error) == (epochs > 1), error
            tidewise("train", model, "log.csv", "--out", model, *more)
        assert tidewise("predict", out, "log.csv", "--out", "scores.csv")[0] == 0
        np.testing.assert_allclose(
            np.loadtxt("scores.csv", skiprows=1), predicted(tidewise, Path(model), "log.csv"), atol=1e-5
        )
        assert not [key for key in store.keys(model) if ".draft" in key]
