"""What this release's trees, transformer, graph models, split models and studies store, a later one must open."""

import csv
import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def within(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / name))


def scores_as_stored(tidewise, *flags):
    assert tidewise("predict", "model", "data.csv", "--out", "now.csv", *flags)[0] == 0
    now, then = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("now.csv", "scores.csv"))
    for name in [name for name in then[0] if name.startswith("score")]:
        assert [float(row.pop(name)) for row in now] == pytest.approx([float(row.pop(name)) for row in then], abs=1e-5)
    assert now == then


@pytest.mark.parametrize(
    ("model", "data"), [("gbdt", "data.csv"), ("transformer", "data.csv"), ("graphsage", "edges.csv --nodes data.csv")]
)
def test_a_bundle_and_a_checkpoint_give_the_stored_scores(tidewise, within, model, data):
    within(model)
    if Path("model/manifest.json").exists():
        scores_as_stored(tidewise)
        Path("model/manifest.json").unlink()
    flags = "--out", "model", "--resume", "--epochs", 1, "--holdout", 0, "--threads", 1
    status, _, error = tidewise("train", model, *data.split(), *flags)
    assert status == 0 and "Going on" in error
    scores_as_stored(tidewise)


def test_a_model_of_several_labels_with_a_spec_of_the_second_version(tidewise, within):
    within("spec-2")
    scores_as_stored(tidewise)


def test_a_split_models_halves_give_the_stored_scores(tidewise, within):
    within("split-model")
    tidewise("predict", "publisher", "theirs.csv", "--out", "partner.csv")
    scores_as_stored(tidewise, "--partner", "partner.csv")


def test_a_study_goes_on(tidewise, within):
    within("study")
    flags = "--out", "model", "--trials", 2, "--epochs", 1, "--holdout", 0.4, "--json"
    _, text, error = tidewise("tune", "lr", "data.csv", *flags)
    assert json.loads(text)["trials"] == 2 and "Trial 1" in error and "Trial 0" not in error
