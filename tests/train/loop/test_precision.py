import numpy as np
import pytest

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.spec import Feature, Spec
from tidewise.train.job import Job
from tidewise.train.loop.precision import with_precision

SPEC = Spec(features=tuple(Feature(name=name, kind="id") for name in "ab"))
WIDE = {"hidden": (512, 512)}


@pytest.fixture
def machine(monkeypatch):
    def become(bf16, gpu=False):
        monkeypatch.setattr("tidewise.train.loop.precision.has_bf16", lambda: bf16)
        monkeypatch.setattr("tidewise.train.loop.precision.has_gpu", lambda: gpu)

    return become


@pytest.mark.parametrize(
    ("model", "settings", "hardware", "address", "expected"),
    [
        ("dcn", {}, (True,), None, True),
        ("dcn", {}, (False,), None, False),
        ("dcn", {}, (True,), "head:6379", False),
        ("dcn", {"bf16": True}, (False,), "head:6379", True),
        ("dcn", {"bf16": False}, (True,), None, False),
        ("deepfm", {}, (True,), None, False),
        ("deepfm", {}, (True, True), None, True),
        ("deepfm", WIDE, (True,), None, True),
        ("dssm", WIDE, (False,), None, False),
        ("lr", {}, (True,), None, None),
    ],
)
def test_the_precision_is_chosen_and_said(machine, tmp_path, model, settings, hardware, address, expected):
    machine(*hardware)
    job, said = Job(model, tmp_path, tmp_path, settings=settings, address=address), []
    chosen = with_precision(job, Checkpoint(model=model, settings=settings, spec=SPEC), said.append)
    assert chosen.settings.get("bf16") is expected
    words = {True: ["Precision: bf16"], False: ["Precision: float32"], None: []}
    assert [line.split(",")[0] for line in said] == words[expected]


@pytest.mark.parametrize(("bf16", "name"), [(True, "bf16"), (False, "float32")])
def test_a_run_keeps_its_precision_on_another_machine_unless_told(tidewise, machine, tmp_path, bf16, name):
    data = write(tmp_path / "log.csv", clicks(300))

    def train(out, epochs, *flags):
        status, _, error = tidewise(
            "train", "dcn", data, "--out", tmp_path / out, "--epochs", epochs, "--threads", 1, "--resume", *flags
        )
        assert status == 0, error
        return error, Checkpoint.load(checkpoints(tmp_path / out)[-1])

    machine(bf16)
    _, stayed = train("stayed", 2)
    assert f"Precision: {name}, since this machine" in train("moved", 1)[0]
    machine(not bf16)
    error, moved = train("moved", 2)
    assert f"Precision: {name}, as in the checkpoint" in error and ("emulates" in error) == bf16
    assert moved.course.validation_loss == stayed.course.validation_loss
    error, changed = train("moved", 3, "--set", f"bf16={not bf16}")
    assert "as set" in error and changed.settings["bf16"] is not bf16


@pytest.mark.parametrize(("model", "small"), [("deepfm", "hidden=16"), ("transformer", "width=16")])
def test_bf16_rounds_differently_and_learns_as_well(tidewise, tmp_path, model, small):
    later = clicks(1000, seed=1)
    data, test = write(tmp_path / "log.csv", clicks(2000)), write(tmp_path / "test.csv", later)
    flags = "--epochs", 2, "--threads", 1, "--holdout", 0, "--set", small
    for bf16 in ("true", "false"):
        tidewise("train", model, data, "--out", tmp_path / bf16, "--set", f"bf16={bf16}", *flags)
    rounded, exact = (predicted(tidewise, tmp_path / bf16, test, "--float32") for bf16 in ("true", "false"))
    assert np.abs(rounded - exact).mean() > 1e-5
    assert auc_of(later, rounded) > auc_of(later, exact) - 0.02 > 0.6
