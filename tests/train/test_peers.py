"""LightGBM's workers as threads, on loopback sockets."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import psutil
import pytest

from tidewise.train.distributed.group import Group
from tidewise.train.embedding.wire import Op, send
from tidewise.train.models.trees.collectives import joined
from tidewise.train.models.trees.peers import connected_peers


def in_threads(work, size, on_gather=lambda items: None):
    items, barrier = [None] * size, threading.Barrier(size, timeout=60)

    class Threaded(Group):
        def gather(self, item):
            items[self.rank] = item
            barrier.wait()
            gathered = list(items)
            if not self.rank:
                on_gather(gathered)
            barrier.wait()
            return gathered

    with ThreadPoolExecutor(size) as pool:
        return [each.result(120) for each in [pool.submit(work, Threaded(rank, size)) for rank in range(size)]]


def test_blocks_of_any_size_arrive_and_a_caller_without_the_secret_is_no_worker():
    sizes = [0, 5, 2**24]

    def with_another_secret(items):
        if isinstance(items[0], tuple):
            with socket.create_connection(items[0]) as link:
                send(link, Op.HELLO, 1, bytes(16))

    def work(group):
        with connected_peers(group, "127.0.0.1") as peers:
            blocks = peers.exchange(
                [np.full(sizes[group.rank], 3 * group.rank + to, np.uint8) for to in range(3)], sizes
            )
            return [set(np.flatnonzero(np.bincount(block)).tolist()) for block in blocks]

    assert in_threads(work, 3, with_another_secret) == [[set(), {3 + to}, {6 + to}] for to in range(3)]


def test_a_worker_that_leaves_is_noticed():
    def work(group):
        with connected_peers(group, "127.0.0.1") as peers:
            return group.rank or peers.exchange([np.zeros(1, np.uint8)] * 2, [1, 1])

    with pytest.raises(ConnectionError):
        in_threads(work, 2)


def test_three_workers_grow_the_trees_of_one_and_leave_no_port_open():
    random = np.random.default_rng(0)
    columns = random.integers(20, size=(3000, 7)).astype(float)  # few values, so that every worker finds the same bins
    labels = columns[:, 0] * columns[:, 5] + 30 * random.normal(size=3000)
    options = {"verbose": -1, "num_threads": 1, "num_leaves": 6}

    def listening():
        return {link.laddr for link in psutil.Process().net_connections() if link.status == psutil.CONN_LISTEN}

    def work(group):
        own, shared = slice(group.rank, None, 3), {"tree_learner": "data", "pre_partition": True, "num_machines": 3}
        with joined(group, "127.0.0.1"):
            data = lightgbm.Dataset(columns[own], labels[own])
            booster = lightgbm.train(options | shared, data, 10, keep_training_booster=True)
            assert listening() <= before
        return booster.predict(columns)

    before, alone = listening(), lightgbm.train(options, lightgbm.Dataset(columns, labels), 10).predict(columns)
    for scores in in_threads(work, 3):
        np.testing.assert_allclose(scores, alone, atol=1e-4)
