"""What a rerun does to its output folder."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.train.logs import clicks, predicted, write
from tidewise.contracts import previous
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.contracts.output import RECORD


@pytest.fixture
def train(tidewise, tmp_path):
    """Each seed gives other rows, and so another model."""

    def run(seed, *flags, rows=None, model="lr", status=0):
        data = write(tmp_path / f"log-{seed}.csv", rows or clicks(400, seed))
        code, out, error = tidewise("train", model, data, "--out", tmp_path / "m", "--epochs", 1, *flags)
        assert code == status, error
        return out + error

    return run


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and previous.PREVIOUS not in each.parts)
    return {str(each.relative_to(folder)): each.read_bytes() for each in files if not each.name.startswith(".")}


def test_a_replaced_model_is_kept_whole_and_can_be_put_back(train, tidewise, tmp_path):
    out = tmp_path / "m"
    train(1)
    first = contents(out)
    assert "tidewise restore" in train(2)
    second, (kept,) = contents(out), previous.replaced_models(out)
    assert second["manifest.json"] != first["manifest.json"]
    assert {name: (kept / name).read_bytes() for name in first} == first
    assert len(predicted(tidewise, kept, tmp_path / "log-1.csv")) == 400
    for expected in (first, second):  # the one that it replaces is kept in its turn
        assert tidewise("restore", out)[0] == 0
        assert contents(out).items() >= expected.items()
        assert [Checkpoint.load(each).files for each in checkpoints(out)]
    assert tidewise("restore", out, "yesterday")[0] == tidewise("restore", tmp_path)[0] == 2


def test_the_last_three_are_kept_and_failed_runs_push_none_out(train, tmp_path):
    out, manifests = tmp_path / "m", []
    for seed in range(6):
        train(seed)
        manifests.append(previous.manifest_of(out))
        if seed == 1:
            (note := previous.replaced_models(out)[0] / "notes.txt").write_text("the good one")
    assert list(map(previous.manifest_of, previous.replaced_models(out))) == manifests[2:5]
    assert [each.name for each in note.parent.iterdir()] == ["notes.txt"]
    before, spec = contents(out), json.loads((out / "spec.json").read_text())
    spec["features"].pop(0)
    (tmp_path / "other.json").write_text(json.dumps(spec))
    for seed in range(6, 10):
        train(seed, "--spec", tmp_path / "other.json", rows=[*clicks(400), {**clicks(1)[0], "click": "?"}], status=2)
    assert contents(out) == before
    assert list(map(previous.manifest_of, previous.replaced_models(out))) == manifests[3:5]


@pytest.mark.parametrize("earlier", [False, True])
def test_files_that_are_the_users_or_were_edited_stay(train, tmp_path, earlier):
    out = tmp_path / "m"
    if earlier:
        train(1)
    names = ["spec.json", "report.html", "results.csv", "checkpoints/00000001/notes.txt", "previous/notes.txt"]
    names += ["graph-0123456789abcdef.onnx.bak"]
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    for seed in (2, 3, 4):
        said = train(seed)
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
    assert "report.new.html" in said and "<html" in (out / "report.new.html").read_text()
    assert (out / "spec.new.json").read_text() == Bundle.load(out).spec.text()


def test_a_spec_alone_never_takes_the_place_of_the_models(train, tidewise, tmp_path):
    out = tmp_path / "m"
    train(1)
    data = write(tmp_path / "wider.csv", [{**row, "city": f"c{place % 5}"} for place, row in enumerate(clicks(400))])
    assert "spec.new.json" in tidewise("train", "lr", data, "--out", out, "--epochs", 0)[1]
    assert "city" in (out / "spec.new.json").read_text() and "city" not in (out / "spec.json").read_text()
    assert tidewise("train", "lr", data, "--out", out, "--epochs", 1)[0] == 0
    assert (out / "spec.json").read_text() == Bundle.load(out).spec.text() and not (out / "spec.new.json").exists()


def test_an_unfinished_runs_checkpoints_outlive_a_run_without_resume(train, tmp_path):
    out = tmp_path / "m"
    train(1)
    (out / "manifest.json").unlink()  # as if it had been killed before its export
    saved = Checkpoint.load(checkpoints(out)[-1])
    train(2)
    (kept,) = (out / previous.PREVIOUS).iterdir()
    assert Checkpoint.load(checkpoints(kept)[-1]) == saved


@pytest.mark.parametrize("edited", [False, True])
def test_a_folder_with_no_record_is_known_by_its_times(train, tmp_path, edited):
    out = tmp_path / "m"
    train(1)
    (out / RECORD).unlink()
    for name in ("report.html", "spec.json") if edited else ():
        os.utime(out / name, (2e9, 2e9))
    before = contents(out)
    train(2, rows=[{**row, "city": "abc"[place % 3]} for place, row in enumerate(clicks(400))])
    assert [(out / name).read_bytes() == before[name] for name in ("report.html", "spec.json")] == [edited] * 2


def test_a_released_model_is_kept_too(train, tmp_path):
    stored = Path(__file__).parents[2] / "stored" / "model"
    shutil.copytree(stored, tmp_path / "m")
    train(1)
    (kept,) = previous.replaced_models(tmp_path / "m")
    assert [each.checked(kept) for each in Bundle.load(kept).files()] and Bundle.load(kept) == Bundle.load(stored)


def test_a_graphs_results_go_with_its_model(train, tidewise, tmp_path):
    out, edges = tmp_path / "m", tmp_path / "edges.csv"
    edges.write_text("from,to\na,b\nb,c\nc,a\n")
    assert tidewise("train", "pagerank", edges, "--out", out)[0] == 0
    results = (out / "results.csv").read_bytes()
    train(1)
    assert not (out / "results.csv").exists()
    assert tidewise("restore", out)[0] == 0 and (out / "results.csv").read_bytes() == results


def test_tune_leaves_the_users_files_and_refuses_other_data_of_the_same_size(tidewise, tmp_path):
    out, rows = tmp_path / "m", clicks(600)
    names = ["spec.json", "report.html", *(f"trial-{number}/notes.txt" for number in range(3))]
    for name in names:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    command = "tune", "lr", write(tmp_path / "log.csv", rows), "--out", out, "--epochs", 1, "--trials"
    assert tidewise(*command, 3)[0] == 0
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)
    assert len(list(out.glob("trial-*/manifest.json"))) == 1
    write(tmp_path / "log.csv", rows[::-1])
    status, _, error = tidewise(*command, 4)
    assert status == 2 and "other data" in error


@pytest.mark.parametrize("name", ["study.jsonl", "trial-1/manifest.json"])
def test_tune_refuses_a_name_that_it_needs(tidewise, tmp_path, name):
    (mine := tmp_path / "m" / name).parent.mkdir(parents=True)
    mine.write_text('{"mine": true}\n')
    status, _, error = tidewise("tune", "lr", write(tmp_path / "log.csv", clicks(600)), "--out", tmp_path / "m")
    assert status == 2 and name.split("/")[0] in error and mine.read_text() == '{"mine": true}\n'
