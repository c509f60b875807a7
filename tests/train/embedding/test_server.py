"""Shards and clients on loopback sockets, in threads. `ray_cases.py` has them in processes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from tidewise.train import Table
from tidewise.train.embedding import sharing
from tidewise.train.embedding.client import Contact, ShardClient
from tidewise.train.embedding.shard import Shard

COUNTING = {"dim": 1, "optimizer": "sgd", "lr": 1.0, "scale": 0}


@pytest.fixture
def server():
    with ExitStack() as stack:

        def start(options, shards, workers, staleness, shared=False):
            made = [Shard(options, shard, shards, workers, staleness, "secret", shared) for shard in range(shards)]
            addresses = [stack.enter_context(closing(shard)).listen("127.0.0.1") for shard in made]
            return Contact(addresses, "secret", options["dim"], workers, staleness)

        yield start


def together(work, workers):
    with ThreadPoolExecutor(workers) as pool:
        return [each.result(60) for each in [pool.submit(work, worker) for worker in range(workers)]]


@pytest.mark.parametrize("shared", [False, True])
def test_synchronous_workers_equal_one_even_when_one_runs_out_first(server, shared):
    contact, alone = server({"dim": 4}, 3, 2, 0, shared), Table(4)
    ids, lengths = np.random.default_rng(0).integers(-20, 20, (2, 30, 16)), (30, 11)

    def work(worker):
        with ShardClient(contact, worker) as client:
            for batch in ids[worker, : lengths[worker]]:
                client.push(batch, client.pull(batch) - 1 - worker)

    together(work, 2)
    for step in range(30):
        live = [worker for worker in (0, 1) if step < lengths[worker]]
        alone.push(ids[live, step], alone.pull(ids[live, step]) - 1 - np.array(live)[:, None, None])
    with ShardClient(contact) as client:
        assert len(client) == len(alone)
        np.testing.assert_allclose(client.peek(alone.ids()), alone.peek(alone.ids()), atol=1e-6)


@pytest.mark.skipif(not sharing.CAN_SHARE, reason="needs Linux")
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "seed": 5}, {"admit_after": 2}, {"half": True}])
def test_a_shared_table_is_read_in_place_as_it_grows_and_gives_a_plain_ones_rows(server, monkeypatch, options):
    alone, random = Table(16, **options), np.random.default_rng(0)
    close = 2e-3 if "half" in options else 0  # which rounds at random
    shards = 1 if "admit_after" in options else 3  # its counts are approximate, and so differ by shard
    monkeypatch.delattr(ShardClient, "_fetch")
    before = Path("/proc/self/maps").read_text().count("tidewise-table")
    with ShardClient(server({"dim": 16, **options}, shards, 1, 0, shared=True), 0) as client:
        for size in [0, 1, *random.integers(2, 8000, 20)]:
            ids = random.integers(-40_000, 40_000, (size, 2))
            np.testing.assert_allclose(client.pull(ids), alone.pull(ids), atol=close)
            for each in (client, alone):
                each.push(ids, np.ones((size, 2, 16)))
        assert len(client) == len(alone) > 40_000
        assert Path("/proc/self/maps").read_text().count("tidewise-table") - before <= 3 * 3 * 2  # none outgrown


@pytest.mark.skipif(not sharing.CAN_SHARE, reason="needs Linux")
def test_a_read_that_a_write_overtakes_or_that_finds_another_file_is_not_believed(server, monkeypatch):
    table, keys = sharing.SharedTable(**COUNTING), np.arange(3)
    layout, mapped = table.layout(), sharing.MappedTables()
    assert mapped.read([layout], keys).tolist() == [[0]] * 3
    table.push(keys, -np.ones((3, 1)))
    assert mapped.read([layout], keys) is None and mapped.read([table.layout()], keys).tolist() == [[1]] * 3

    region_of = sharing._region_of
    monkeypatch.setattr(sharing, "_region_of", lambda arena: region_of(arena)._replace(path=__file__))
    with ShardClient(server(COUNTING, 2, 1, 0, shared=True), 0) as client:
        client.push([7], [[-2]])
        assert client.pull([7, 8]).tolist() == [[2], [0]]


@pytest.mark.parametrize("staleness", [1, 3])
def test_a_pull_lacks_no_more_than_the_bound_through_prefetch_and_cache(server, staleness):
    contact = server(COUNTING, 2, 2, staleness)

    def work(worker):
        lags = []
        with ShardClient(contact, worker) as client:
            for step in range(40):
                lags.append(step - client.pull([0, 1]).min())
                client.prefetch([0, 1])
                time.sleep(0.003 * worker)
                client.push([worker], [[-1]])
        return lags

    assert max(together(work, 2)[0]) == staleness
    with ShardClient(contact) as client:
        while client.pull([0, 1]).sum() < 80:
            time.sleep(0.01)
        assert client.pull([0, 1]).ravel().tolist() == [40, 40]


def test_asynchronous_workers_wait_for_nobody(server):
    with ShardClient(server(COUNTING, 2, 2, None), 0) as client:
        for _ in range(50):
            client.push([7, 7], [[-1], [-1]])
        assert client.pull([[7], [8]]).tolist() == [[[100]], [[0]]]


def test_a_save_loads_on_another_number_of_shards(server, tmp_path):
    ids = np.arange(100)
    with ShardClient(server({"dim": 2}, 3, 1, 0), 0) as first, ShardClient(server({"dim": 2}, 2, 1, 0), 0) as second:
        first.push(ids, np.ones((100, 2)))
        first.save(tmp_path)
        second.load(tmp_path)
        for client in (first, second):
            client.push(ids, np.ones((100, 2)))
        assert len(second) == 100 and (first.pull(ids) == second.pull(ids)).all()
        with pytest.raises(ValueError, match="save to a new folder"):
            second.save(tmp_path)


def test_what_a_shard_refuses_reaches_the_client(server):
    contact = server({**COUNTING, "max_bytes": 1000}, 1, 1, 0)
    with pytest.raises(ValueError, match="another parameter server"):
        ShardClient(contact._replace(secret="other"))
    with ShardClient(contact, 0) as client:
        client.push(np.arange(500), np.ones((500, 1)))
        with pytest.raises(ValueError, match=r"a push was lost.*raise max_bytes"):
            client.flush()
        assert client.pull([1]).item() == 0
