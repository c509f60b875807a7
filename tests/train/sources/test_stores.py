"""Logs, checkpoints and models in S3, as SeaweedFS serves it."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests.train.logs import clicks, predicted, until, write
from tests.train.runners.test_processes import isolated, namespace
from tidewise.contracts.stores import bucket, mirror
from tidewise.contracts.stores.bucket import Bucket
from tidewise.contracts.stores.paths import mirror_of
from tidewise.lab.servers import free_port

ROWS = clicks(900)
QUICK_POLLS = "from tidewise.cli import main, stores; stores.POLL_S = 0.2; main()"


@pytest.fixture
def log(store, tmp_path):
    """In the store, and the same on disk."""
    for part, rows in (("day=1/a b.csv", ROWS[:500]), ("day=2/a%20b.csv", ROWS[500:])):
        (file := tmp_path / "log" / part).parent.mkdir(parents=True)
        store.put(f"log/{part}", write(file, rows).read_bytes())
    return f"{store.url}/log"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bucket, "PATIENCE_S", 0.0)


def scores(tidewise, store, model="model"):
    store.move()
    status, _, error = tidewise("predict", f"{store.url}/{model}", f"{store.url}/log", "--out", f"{store.url}/s.csv")
    assert status == 0 and f"to {store.url}/s.csv" in error, error
    return np.loadtxt(io.BytesIO(store.get("s.csv")), skiprows=1)


def on_disk(tidewise, model, *flags):
    assert tidewise("train", model, "log", "--out", "local", *flags)[0] == 0
    return predicted(tidewise, Path("local"), "log")


def cutting(store, marker, way="up", times=10**9, after_bytes=0):
    """Cut the connections, from the first chunk that has the marker and so many bytes more."""
    seen = {"bytes": None, "cuts": 0}

    def fault(chunk, going):
        if seen["bytes"] is None and marker in chunk:
            seen["bytes"] = 0
        if seen["bytes"] is None or going != way or seen["cuts"] >= times:
            return False
        seen["bytes"] += len(chunk)
        seen["cuts"] += seen["bytes"] > after_bytes
        return seen["bytes"] > after_bytes

    store.relay.fault = fault
    return seen


@pytest.mark.parametrize("model", ["lr", "gbdt"])
def test_each_step_on_another_machine_gives_the_model_that_one_disk_gives(tidewise, store, log, model):
    command = "train", model, log, "--out", f"{store.url}/model", "--resume", "--epochs"
    store.put("model/notes.txt", b"mine")
    status, out, error = tidewise(*command, 2)
    assert status == 0 and f"Report: {store.url}/model/report.html" in out, error
    store.move()
    assert f"Going on from {store.url}/model/checkpoints/" in tidewise(*command, 5)[2]
    on_disk(tidewise, model, "--epochs", 2)
    assert (scores(tidewise, store) == on_disk(tidewise, model, "--resume", "--epochs", 5)).all()
    assert {"manifest.json", "report.html", "spec.json", "notes.txt"} <= set(store.keys("model"))
    kept = sorted(file.relative_to("local/checkpoints").as_posix() for file in Path("local/checkpoints").glob("*/*"))
    assert store.keys("model/checkpoints") == kept


def test_a_replaced_model_is_restored_from_the_store(tidewise, store, log):
    tidewise("train", "lr", log, "--out", f"{store.url}/model", "--epochs", 1)
    first = scores(tidewise, store)
    tidewise("train", "lr", log, "--out", f"{store.url}/model", "--epochs", 3)
    assert (scores(tidewise, store) != first).any()
    assert tidewise("restore", f"{store.url}/model")[0] == 0 and (scores(tidewise, store) == first).all()


@pytest.mark.parametrize(
    "marker", [b"00000002/table-0", b"00000002/checkpoint.json", b"/embeddings-", b"model/manifest"]
)
def test_a_store_that_goes_away_half_way_leaves_a_whole_model_and_a_run_to_resume(
    tidewise, store, log, impatient, marker
):
    command = "train", "lr", log, "--out", f"{store.url}/model", "--epochs"
    assert tidewise(*command, 1)[0] == 0
    before = scores(tidewise, store)
    writing = {"now": False}

    def fault(chunk, way):
        line = chunk.partition(b"\r\n")[0]
        writing["now"] |= line.startswith((b"PUT", b"POST")) and marker in line and b"/previous/" not in line
        return writing["now"]

    store.relay.fault = fault
    status, _, error = tidewise(*command, 3, "--resume")
    assert status == 1 and f"cannot write {store.url}/model/" in error
    store.relay.fault = None
    assert (scores(tidewise, store) == before).all()
    assert tidewise(*command, 3, "--resume")[0] == 0
    assert (scores(tidewise, store) == on_disk(tidewise, "lr", "--epochs", 3)).all()


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_transfer_that_is_cut_in_the_middle_is_never_seen_in_part_and_is_tried_again(store, monkeypatch, way):
    data, file = np.random.default_rng(0).bytes(24 * 2**20), mirror_of(Path(f"{store.url}/big/file"), "written")
    if way == "up":
        mirror.make_room(file.parent)
        file.write_bytes(data)
    else:
        store.put("big/file", data)
    copy = mirror.push if way == "up" else mirror.pull
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"cannot (read|write) {store.url}/big/file"):
        patch.setattr(bucket, "PATIENCE_S", 0.0)
        cutting(store, b"big", way, after_bytes=12 * 2**20)
        copy(file.parent)
    assert not (store.keys("big") if way == "up" else list(file.parent.iterdir()))
    seen = cutting(store, b"big", way, times=12, after_bytes=12 * 2**20)
    copy(file.parent)
    assert seen["cuts"] and store.get("big/file") == file.read_bytes() == data


def test_an_object_that_is_replaced_within_a_second_is_fetched_again(store):
    file = mirror_of(Path(f"{store.url}/note"), "read")
    for text in (b"one", b"two", b"six"):
        store.put("note", text)
        assert mirror.pull(file) and file.read_bytes() == text and not mirror.pull(file)


def test_a_followed_folder_is_learned_and_served_from_another_machine(store, tmp_path):
    def start(*arguments):
        store.move()
        return subprocess.Popen([sys.executable, "-c", QUICK_POLLS, *map(str, arguments)], stderr=subprocess.DEVNULL)

    def learned():
        found = Bucket("s3", "shop").download(f"{store.url.rpartition('/')[2]}/model/manifest.json", tmp_path / "m")
        return found and json.loads((tmp_path / "m").read_text())["rows_learned"]

    def score():
        try:
            return httpx.post(f"http://127.0.0.1:{port}/score", json={"rows": ROWS[:1]}).json()["scores"]
        except httpx.TransportError:
            return None

    port, running = free_port(), [start("train", "lr", f"{store.url}/log", "--out", f"{store.url}/model", "--follow")]
    try:
        store.put("log/1.csv", write(tmp_path / "1.csv", ROWS[:500]).read_bytes())
        until(lambda: learned() == 500, 120)
        running.append(start("serve", f"{store.url}/model", "--port", port, "--target-ms", 60_000))
        first = until(score, 120)
        store.put("log/2.csv", write(tmp_path / "2.csv", ROWS[500:]).read_bytes())
        until(lambda: learned() == 900 and score() != first, 120)
        running[0].send_signal(signal.SIGTERM)
        running[0].wait(60)
        assert learned() == 900
    finally:
        for each in running:
            each.kill()
            each.wait()


def test_an_object_that_is_replaced_while_it_is_read_comes_whole(store, tmp_path):
    replaced = []

    def replace_once(chunk, way):
        if way == "up" and chunk.startswith(b"GET") and not replaced:
            replaced.append(store.put("log.csv", b"the new and longer one"))

    store.put("log.csv", b"the old")
    store.relay.fault = replace_once
    assert Bucket("s3", "shop").download(f"{store.url.rpartition('/')[2]}/log.csv", tmp_path / "copy")
    assert replaced and (tmp_path / "copy").read_bytes() == b"the new and longer one"


def test_what_is_wrong_is_said_in_the_users_own_urls(tidewise, store, log):
    store.put("bad/log.csv", b"click,a\n1,x\n0,y\n1\n")
    for data, out, message in [
        (f"{store.url}/bad", "m", f"{store.url}/bad/log.csv, line 4 has 1 cell"),
        (f"{store.url}/none", "m", f"{store.url}/none does not exist"),
        (log, "s3://no-such/m", "there is no bucket s3://no-such"),
        (log, f"{log}/m", "would be read as data"),
        (log, "s3://me:secret@shop/m", "credentials and endpoints go in the environment"),
        (log, f"{store.url}/../../m", "expected a URL"),
    ]:
        status, _, error = tidewise("train", "lr", data, "--out", out)
        assert status == 2 and message in error and "secret" not in error
    command = [sys.executable, "-m", "tidewise", "train", "lr", log, "--out", "m"]
    refused = subprocess.run(
        command, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, capture_output=True, text=True
    )
    assert refused.returncode == 2 and "your credentials" in refused.stderr


def test_a_cluster_needs_no_shared_disk():
    if not (shutil.which("weed") and namespace()):
        pytest.skip("needs SeaweedFS's weed on PATH, and private namespaces from unshare")
    assert "2 passed" in isolated(sys.executable, "-m", "pytest", "--tb=short", "tests/train/sources/cluster_cases.py")
