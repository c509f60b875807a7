import gzip
import json
import subprocess
import sys
import threading
import time
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.train.logs import clicks, predicted, write
from tidewise.contracts.checkpoint import Checkpoint, Position, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Feature, Spec
from tidewise.contracts.target import Label
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Parser
from tidewise.scoring.scorer import Scorer
from tidewise.serve.current import Model
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.loop import following
from tidewise.train.outcome import StoppedError
from tidewise.train.runners.fitting import fit

SPEC = Spec(label=Label(column="y", negative="0", positive="1"), features=(Feature(name="k", kind="id"),))


def test_no_row_is_lost_or_repeated_as_the_workers_change(tmp_path, monkeypatch):
    monkeypatch.setattr("tidewise.data.stream.log.BLOCK_ROWS", 50)
    rows = [{"y": at % 2, "k": at} for at in range(400)]
    write(tmp_path / "a.csv", rows[:150])
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress(write(tmp_path / "b.csv.gz", rows[150:271]).read_bytes()))
    parquet.write_table(pa.Table.from_pylist(rows[271:]), tmp_path / "c.parquet", row_group_size=17)
    position, seen = Position(), []
    for size in [3, 1, 2, 5, 4] * 4:
        loaders = [BatchLoader(SPEC, 7, 0, 0.1, Group(rank, size)) for rank in range(size)]
        steps = [list(islice(loader.steps(Log(tmp_path, loader.columns), position), 4)) for loader in loaders]
        assert len({tuple(step.position.model_dump_json() for step in own) for own in steps}) == 1
        seen += [key for own in steps for step in own for key in step.batch.keys]
        position = Position.model_validate_json(steps[0][-1].position.model_dump_json()) if steps[0] else position
    held = [
        key
        for loader in loaders
        for batch in loader.validation(Log(tmp_path, loader.columns), False)
        for key in batch.keys
    ]
    assert 20 < len(held) < 60 and len(seen + held) == len(set(seen + held)) == 400


def stop_early(job):
    launcher = Group()
    launcher.stopping.set()
    with pytest.raises(StoppedError):
        fit(job, launcher)
    return Checkpoint.load(checkpoints(job.out)[-1]).course.rows


def test_a_run_that_is_stopped_and_damaged_ends_as_an_undisturbed_one(tidewise, tmp_path):
    data, out, flags = write(tmp_path / "log.csv", clicks()), tmp_path / "m", ("--epochs", 2, "--threads", 1)
    tidewise("train", "deepfm", data, "--out", tmp_path / "whole", *flags, "--set", "bf16=false")
    rows, _ = (stop_early(Job("deepfm", data, out, settings={"bf16": False}, resume=True, threads=1)) for _ in range(2))
    (checkpoints(out)[-1] / "table-0.safetensors").write_bytes(b"cut")
    (out / "checkpoints" / ".draft").mkdir()
    (out / "checkpoints" / ".draft" / "table-1.safetensors").write_bytes(b"cut short")
    assert "another dim" in tidewise("train", "deepfm", data, "--out", out, "--resume", "--set", "dim=3")[2]
    status, _, error = tidewise("train", "deepfm", data, "--out", out, *flags, "--resume")
    assert status == 0 and "Skipping a checkpoint" in error and f"after {rows} rows" in error
    assert (predicted(tidewise, out, data) == predicted(tidewise, tmp_path / "whole", data)).all()


def test_the_best_pass_is_exported_and_training_stops_soon_after_it(tmp_path):
    random = np.random.default_rng(0)
    noise = [{"y": random.integers(2), "k": f"k{random.integers(1500)}"} for _ in range(4000)]
    outcome = fit(Job("lr", write(tmp_path / "log.csv", noise), tmp_path / "m", settings={"damping": 1}))
    losses = outcome.checkpoint.course.validation_loss
    assert len(losses) == 8 and outcome.bundle.rows_learned == losses[0][0] and len(checkpoints(tmp_path / "m")) <= 3
    assert outcome.quality.figures["log_loss"] == pytest.approx(losses[0][1], abs=1e-5)


def exported(out, rows):
    end_s = time.monotonic() + 60
    while not (out / "manifest.json").exists() or Bundle.load(out).rows_learned < rows:
        assert time.monotonic() < end_s
        time.sleep(0.02)
    bundle = Bundle.load(out)
    assert bundle.rows_learned == rows
    return Model(Parser(bundle.spec, labelled=False), Scorer(out, bundle))


def test_following_exports_only_changes_and_an_evicted_id_leaves_serving(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "POLL_S", 0.02)
    (logs := tmp_path / "logs").mkdir()
    (tmp_path / "spec.json").write_text(SPEC.text())
    settings, launcher = {"max_bytes": 30_000, "batch": 50}, Group()
    job = Job("lr", logs, tmp_path / "m", spec=tmp_path / "spec.json", follow=True, every_s=0, settings=settings)
    worker = threading.Thread(target=fit, args=(job, launcher))

    def add(name, text):
        with (logs / name).open("a") as file:
            file.write(text)

    def learned(*keys):
        *scores, stranger = model.scorer(model.tokens([{"k": key} for key in (*keys, "stranger")]))
        return [score != stranger for score in scores]

    worker.start()
    try:
        add("1.csv", "y,k\n1,oldest\n1,hal")
        model = exported(job.out, 1)
        add("1.csv", "f\n" + "".join(f"{at % 2},k{at}\n" for at in range(900)))
        model = exported(job.out, 902)
        assert learned("oldest", "half", "hal") == [True, True, False]
        for day in range(8):
            add(f"2-{day}.csv", "y,k\n" + "".join(f"1,day{day}-{at}\n" for at in range(20)))
            model = exported(job.out, 922 + 20 * day)
            if 0 < day < 4:
                assert len(next(iter(model.scorer.layers.values())).rows) == 22  # with the intercept and the zeros
        assert 1 < len(model.scorer.layers) <= 5 and learned("oldest", "day0-0", "day7-0") == [False, True, True]
    finally:
        launcher.stopping.set()
        worker.join()
    add("1.csv", "1,late\n")
    launcher = Group()
    launcher.note = lambda note: "Exported" in str(note) and launcher.stopping.set()
    fit(job, launcher)
    model = exported(job.out, 1063)
    assert len(model.scorer.layers) == 1 and learned("oldest", "day0-0", "late") == [False, True, True]


def test_following_keeps_what_came_before_a_bad_row(tidewise, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    write(logs / "1.csv", clicks(300))
    write(logs / "2.csv", [clicks(1)[0] | {"price": "free"}])
    status, _, error = tidewise("train", "lr", logs, "--out", tmp_path / "m", "--follow")
    assert status == 2 and "2.csv, line 2" in error and Bundle.load(tmp_path / "m").rows_learned == 300


def test_following_standard_input_and_stopping_on_a_signal(tmp_path):
    out, lines = tmp_path / "m", [f"{json.dumps(row)}\n" for row in clicks(500)]
    command = [sys.executable, "-m", "tidewise", "train", "lr", "-", "--out", out, "--follow"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
        process.stdin.write("".join(lines[:300]))
        process.stdin.flush()
        exported(out, 300)
        second = subprocess.run(command, input="", capture_output=True, text=True)
        process.terminate()
        assert process.wait(60) == 0 and second.returncode == 2 and "another training" in second.stderr
    subprocess.run(command, input="".join(lines[300:]), text=True, check=True)
    assert Bundle.load(out).rows_learned == Checkpoint.load(checkpoints(out)[-1]).course.rows == 500
