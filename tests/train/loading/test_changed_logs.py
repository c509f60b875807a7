"""Logs that are rotated, added to or replaced between two runs, or under one that follows them."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from tests.train.logs import clicks, until, write
from tests.train.watched import ROWS, counted_job
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.train import Table
from tidewise.train.distributed.group import Group
from tidewise.train.loop import following
from tidewise.train.outcome import StoppedError
from tidewise.train.runners.fitting import fit

STORED = Path(__file__).parents[2] / "stored"


def add(path, first, count):
    header = "" if path.exists() and path.stat().st_size else "y,row\n"
    with path.open("a") as file:
        file.write(header + "".join(f"{at % 2},{at}\n" for at in range(first, first + count)))


def learned(job):
    """The rows learned, and how many of them were different."""
    folder, table = checkpoints(job.out)[-1], Table(2, "adam")
    table.load(folder / "table-0.safetensors")
    return Checkpoint.load(folder).course.rows, len(table.ids()) - 1  # the intercept has an ID too


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_S", 0.01)
    monkeypatch.setattr("tidewise.data.stream.log.SETTLED_S", 0.5)
    (tmp_path / "logs").mkdir()
    return replace(counted_job("lr", tmp_path, every_s=0, epochs=None), data=tmp_path / "logs")


@contextmanager
def followed(job):
    launcher = Group()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fit, replace(job, follow=True), launcher)

        def reach(rows):
            until(
                lambda: (
                    run.done() or ((job.out / "manifest.json").exists() and Bundle.load(job.out).rows_learned >= rows)
                ),
                60,
            )

        try:
            yield reach
        finally:
            launcher.stopping.set()
        run.result()


def renamed(log):
    log.rename(log.with_name("log.csv.1"))


def copied_and_emptied(log):
    shutil.copy(log, log.with_name("log.csv.1"))
    log.write_text("")


def zipped(log):
    log.with_name("log.csv.1.gz").write_bytes(gzip.compress(log.read_bytes()))
    log.unlink()


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("rotate", [renamed, copied_and_emptied, zipped])
def test_following_learns_each_row_once_through_a_rotation(job, rotate, alone):
    add(log := job.data / "log.csv", 0, 1000)
    with followed(job := replace(job, data=log if alone else job.data)) as reach:
        reach(1000)
        add(log, 1000, 50)
        rotate(log)
        add(log, 2000, 1500)  # longer than the file whose name it has
        reach(2550)
        add(log, 5000, 10)
        reach(2560)
    assert learned(job) == (2560, 2560)


def test_following_knows_files_that_were_rotated_while_it_was_down(job):
    add(log := job.data / "log.csv", 0, 300)
    fit(replace(job, epochs=1))
    for turn in (1, 2):
        add(log, 1000 * turn, 20)
        if turn == 2:
            (job.data / "log.csv.1").rename(job.data / "log.csv.2")
        renamed(log)
        add(log, 1000 * turn + 500, 400)
        with followed(job) as reach:
            reach(300 + 420 * turn)
    assert learned(job) == (1140, 1140)


def test_resuming_learns_new_rows_and_only_those(job, tmp_path):
    job = replace(job, epochs=1, resume=True)
    add(job.data / "b.csv", 0, 300)
    fit(job)
    add(job.data / "a.csv", 1000, 200)
    add(job.data / "b.csv", 300, 50)
    fit(job)
    assert learned(job) == (550, 550)
    (job.data / "b.csv").rename(job.data / "c.csv")
    fit(job)
    assert learned(job) == (550, 550)
    add(tmp_path / "a.csv", 2000, 200)  # another file, of the same name and size
    fit(replace(job, data=tmp_path / "a.csv"))
    assert learned(job) == (750, 750)


def test_resuming_notices_a_change_in_the_middle_of_a_file(job):
    add(log := job.data / "log.csv", 0, 3000)
    fit(job := replace(job, epochs=1, resume=True, every_s=60))
    log.write_text(log.read_text().replace(",1500\n", ",9500\n"))
    fit(job)
    assert learned(job) == (6000, 3001)


def test_a_file_that_comes_while_a_run_is_stopped_is_learned_with_the_rest(job):
    job, launcher = replace(job, epochs=1, resume=True, every_s=60), Group()
    add(job.data / "b.csv", 0, ROWS)
    launcher.stopping.set()
    with pytest.raises(StoppedError):
        fit(job, launcher)
    before, _ = learned(job)
    add(job.data / "a.csv", 1000, 200)
    fit(job)
    assert learned(job) == (before + ROWS + 200, ROWS + 200)


@pytest.mark.parametrize(
    ("model", "rows", "message"),
    [
        ("lr", [row for row in clicks(90, 1) if row["click"] == "1"], "all have one label"),
        ("gbdt", clicks(90, 1), "only with the same rows"),
    ],
)
def test_resuming_refuses_new_rows_that_would_spoil_the_model(tidewise, tmp_path, model, rows, message):
    flags = "--out", tmp_path / "m", "--epochs", 2, "--resume"
    assert tidewise("train", model, write(tmp_path / "a.csv", clicks(200)), *flags)[0] == 0
    status, _, error = tidewise("train", model, write(tmp_path / "b.csv", rows), *flags)
    assert status == 2 and message in error


@pytest.mark.parametrize(("stopped", "rows"), [(False, 24 + 12), (True, 24 + 14)])
def test_a_checkpoint_of_version_1_keeps_its_place(tidewise, tmp_path, stopped, rows):
    manifest = shutil.copytree(STORED / "checkpoint", tmp_path / "m" / "checkpoints") / "00000001" / "checkpoint.json"
    lines, stored = (STORED / "spec" / "log.csv").read_bytes().splitlines(True), json.loads(manifest.read_text())
    if stopped:  # 10 rows into its second pass
        stored["position"] = {"epoch": 1, "marks": {}, "block": ["log.csv", 24], "taken": 10}
        manifest.write_text(json.dumps(stored))
    (tmp_path / "log.csv").write_bytes(b"".join(lines + lines[1:13] * (not stopped)))
    command = "train", "deepfm", tmp_path / "log.csv", "--out", tmp_path / "m", "--resume", "--holdout", 0
    assert f"Pass 2: {rows} rows" in tidewise(*command, "--epochs", 2)[2]


def test_a_data_file_with_an_underscore_is_read_and_what_is_not_read_is_named(tidewise, tmp_path):
    (logs := tmp_path / "logs" / "_temporary").mkdir(parents=True)
    for seed, name in enumerate(("../a.csv", "../_b.csv", "../c.csv.part", "../_SUCCESS", "d.csv")):
        write(logs / name, clicks(100, seed))
    _, output, error = tidewise("train", "lr", logs.parent, "--out", tmp_path / "m", "--holdout", 0, "--json")
    assert json.loads(output)["rows"] == 200 and "logs: _temporary/d.csv, c.csv.part\n" in error
