"""Files that releases wrote. They must open, and mean the same, in every later one."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.train.logs import predicted
from tidewise.contracts.assignment import Assignment, Heartbeat
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Spec
from tidewise.train import Table

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests" / "stored"
LOG, SCORES = STORED / "spec" / "log.csv", np.loadtxt(STORED / "model" / "scores.csv", skiprows=1)


def test_a_bundle_and_its_spec_give_the_scores_that_they_gave(tidewise, tmp_path):
    model = shutil.copytree(STORED / "model", tmp_path / "m")
    assert Spec.load(STORED / "spec" / "spec.json") == Bundle.load(model).spec
    np.testing.assert_allclose(predicted(tidewise, model, LOG), SCORES, atol=1e-6)


def test_a_checkpoint_exports_those_scores_and_learns_on(tidewise, tmp_path):
    shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoints")
    command = "train", "deepfm", LOG, "--out", tmp_path, "--resume", "--holdout", 0, "--epochs"
    assert "after 24 rows" in tidewise(*command, 1)[2]
    np.testing.assert_allclose(predicted(tidewise, tmp_path, LOG), SCORES, atol=1e-6)
    assert "Pass 2: 48 rows" in tidewise(*command, 2)[2]


def test_a_checkpoint_of_the_second_version_does_too(tidewise, tmp_path):
    shutil.copytree(STORED / "checkpoint-2" / "00000002", tmp_path / "checkpoints" / "00000002")
    command = "train", "deepfm", LOG, "--out", tmp_path, "--resume", "--holdout", 0, "--epochs"
    assert "after 48 rows" in tidewise(*command, 2)[2]
    scores = np.loadtxt(STORED / "checkpoint-2" / "scores.csv", skiprows=1)
    np.testing.assert_allclose(predicted(tidewise, tmp_path, LOG), scores, atol=1e-6)
    assert "Pass 3: 72 rows" in tidewise(*command, 3)[2]


def test_a_table_has_its_rows_and_its_optimizers_state():
    table = Table(2, "adagrad", 1.0)
    table.load(STORED / "table" / "table.safetensors")
    table.push([7], [[3, 0]])
    assert table.peek([-(2**63), 7]).ravel() == pytest.approx([-1, 1, -1.6, 0])


def test_an_assignment_a_heartbeat_and_the_manuals_example():
    assert Assignment.read(STORED / "assignment").workers[0].share == 2
    assert Heartbeat.read(STORED / "assignment").recent[0].tier == "task"
    example = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "recovery.md").read_text(), re.DOTALL)[1]
    assert Assignment.model_validate_json(example).leaving == ("spot-3",)
