"""Following a topic of librdkafka's mock cluster, which speaks Kafka's protocol on loopback."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from testbed.learned import learned_counts
from tests.train.logs import auc_of, clicks, predicted, until, write
from tests.train.watched import counted_job
from tidewise._errors import InputError
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.contracts.position import Mark
from tidewise.contracts.spec import Header
from tidewise.data.stream import broker, kafka
from tidewise.data.stream.blocks import column_text
from tidewise.train.distributed.group import Group
from tidewise.train.loop.progress import Progress
from tidewise.train.runners.fitting import fit

confluent_kafka = pytest.importorskip("confluent_kafka")


class Cluster:
    def __init__(self):
        self.producer = confluent_kafka.Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (only,) = self.producer.list_topics("clicks", timeout=30).brokers.values()
        self.url = f"kafka://{only.host}:{only.port}/clicks"

    def send(self, messages):
        for number, each in enumerate(messages):
            self.producer.produce("clicks", json.dumps(each) if isinstance(each, dict) else each, partition=number % 3)
        assert not self.producer.flush(30)

    def topic(self, query="", header=None, say=print):
        return kafka.Topic(Path(self.url + query), ["n"], header, say)


@pytest.fixture
def cluster():
    return Cluster()


def cells(blocks):
    return [cell for each in blocks for cell in column_text(each.cells(np.arange(len(each)), ["n"]), 0).to_pylist()]


@contextmanager
def following(cluster, out, *flags, model="lr"):
    command = [sys.executable, "-m", "tidewise", "train", model, cluster.url, "--out", out, "--follow", *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def saved_rows(out):
    try:
        return Checkpoint.load(checkpoints(out)[-1], verify=False).course.rows
    except (InputError, IndexError):
        return 0


def test_each_row_is_learned_once_across_a_stop_and_a_crash(cluster, tmp_path):
    """Each row has an ID of its own, whose steps Adam counts."""
    rows, launcher = [{"y": at % 2, "row": at} for at in range(9000)], Group()
    job = replace(counted_job("fm", tmp_path, epochs=None, follow=True), data=Path(cluster.url))
    cluster.send(rows[:4000])
    launcher.note = lambda note: isinstance(note, Progress) and note.course.rows > 500 and launcher.stopping.set()
    fit(job, launcher)
    assert 500 < saved_rows(job.out) < 4000
    cluster.send(rows[4000:6000])
    with following(cluster, job.out, model="fm"):
        until(lambda: saved_rows(job.out) >= 4000)
        cluster.send(rows[6000:8000])
        until(lambda: Bundle.load(job.out).rows_learned >= 6000)  # and it is killed, wherever it has come to
    cluster.send(rows[8000:])
    with following(cluster, job.out, model="fm") as process:
        until(lambda: Bundle.load(job.out).rows_learned == 9000)
        process.send_signal(signal.SIGTERM)
        process.wait(60)
    counts = learned_counts(job.out)
    assert saved_rows(job.out) == len(counts) == 9000 and set(counts.values()) == {1}


def test_a_round_that_was_begun_is_found_again_by_another_process(cluster, monkeypatch):
    monkeypatch.setattr(kafka, "BLOCK_ROWS", 7)
    cluster.send([{"n": number} for number in range(50)] + [None, b""])
    first = cluster.topic()
    parts = first.parts(blocks := list(first.unread({})[1]))
    cluster.send([{"n": "later"}])
    assert sorted(map(int, cells(blocks))) == list(range(50)) and len(parts) == 3
    assert cells(block for part in parts for block in cluster.topic().blocks_of(part)) == cells(blocks)
    assert cells(cluster.topic().unread({part.file: part.end for part in parts})[1]) == ["later"]


def test_a_spec_is_inferred_from_messages_with_no_names(tidewise, cluster, tmp_path):
    rows = clicks(1500)
    cluster.send("\t".join(row.values()) for row in rows)
    with following(cluster, tmp_path / "m", "--columns", ",".join(rows[0]), "--set", "batch=16"):
        until(lambda: saved_rows(tmp_path / "m") == 1500 and (tmp_path / "m" / "manifest.json").exists())
    assert auc_of(rows, predicted(tidewise, tmp_path / "m", write(tmp_path / "log.csv", rows))) > 0.68


@pytest.mark.parametrize("bad", [b'{"n": ', b"\x00\x00\x00\x00\x07avro", b'{"n": "caf\xe9"}'])
def test_a_bad_message_is_named_and_can_be_passed_over(cluster, bad):
    cluster.send([*[{"n": 1}] * 7, bad, *[{"n": 1}] * 4])
    with pytest.raises(InputError, match=r"clicks/1, offset 2 \(to pass over it, add \?skip=1:2"):
        cells(cluster.topic().blocks())
    assert len(cells(cluster.topic("?skip=1:2").blocks())) == 11


def test_offsets_that_the_broker_does_not_have_are_not_passed_over_in_silence(cluster):
    cluster.send([{"n": 1}])
    (part,) = cluster.topic().parts(cluster.topic().blocks())
    with pytest.raises(InputError, match="the checkpoint has learned up to 9; if the topic was made anew"):
        list(cluster.topic().unread({part.file: Mark(rows=9, line=9)})[1])
    for _ in range(12):  # the mock keeps 5 MB of a partition
        cluster.send([{"n": "x" * 900_000}])
    said = []
    assert list(cluster.topic(say=said.append).unread({part.file: part.end})[1])
    assert len(said) == 1 and "dropped offsets 1 to" in said[0]


def test_a_broker_that_goes_away_is_waited_for_and_no_place_is_lost(monkeypatch):
    cluster, said = Cluster(), []
    cluster.send([{"n": 1}])
    (part,), topic = cluster.topic().parts(cluster.topic().blocks()), cluster.topic(say=said.append)
    monkeypatch.setattr(broker, "ANSWER_S", 0.5)
    del cluster.producer
    with pytest.raises(InterruptedError):
        list(topic.blocks_of(part))
    marks, blocks = topic.unread({part.file: part.start})
    assert not list(blocks) and marks == {part.file: part.start} and "does not answer" in said[0]
    with pytest.raises(ConnectionError, match="does not answer"):
        cluster.topic()


def test_what_cannot_be_followed_is_refused(tidewise, cluster, tmp_path, monkeypatch):
    cluster.send([b"1,a", b"0,b"])
    assert cells(cluster.topic(header=Header(names=("y", "n"))).blocks()) == ["a", "b"]
    (tmp_path / "kafka.conf").write_text("# settings\nno.such.setting = 1\n")
    for url, flags, message in [
        (cluster.url, [], "add --follow"),
        (cluster.url, ["--follow"], "name their columns with --columns"),
        (cluster.url.removesuffix("/clicks"), ["--follow"], "kafka://HOST:PORT/TOPIC"),
    ]:
        status, _, error = tidewise("train", "lr", url, "--out", tmp_path / "m", *flags)
        assert status == 2 and message in error
    monkeypatch.setenv("TIDEWISE_KAFKA_CONFIG", str(tmp_path / "kafka.conf"))
    assert "no.such.setting" in tidewise("train", "lr", cluster.url, "--out", tmp_path / "m", "--follow")[2]
