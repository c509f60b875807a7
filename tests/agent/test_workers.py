"""Several processes of one service."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.agent.probes import eventually
from tidewise.lab.servers import fetch, free_port, running

APP = "tests.agent.apps.workers"
SERVERS = {
    "uvicorn": f"uvicorn {APP}:asgi --workers 2 --lifespan off --no-access-log --port {{}}",
    "gunicorn": f"gunicorn {APP}:wsgi -w 2 -b 127.0.0.1:{{}}",
    "gunicorn, preloaded": f"gunicorn {APP}:wsgi --preload -w 2 -b 127.0.0.1:{{}}",
}


def samples(url, name):
    families = text_string_to_metric_families(fetch(url + "/metrics").decode())
    return [sample for family in families for sample in family.samples if sample.name == f"tidewise_{name}"]


def total(url, name="requests_total"):
    return sum(sample.value for sample in samples(url, name))


@pytest.mark.parametrize("server", SERVERS.values(), ids=SERVERS)
def test_every_scrape_has_all_workers_counts_and_a_death_takes_none_away(server):
    port, workers, sent = free_port(), set(), 0
    with running([sys.executable, "-m", *server.format(port).split()], port) as url, ThreadPoolExecutor(6) as pool:

        def load_until(count):
            nonlocal sent
            workers.update(map(int, pool.map(fetch, [url] * 30)))
            sent += 30
            return len(workers) >= count

        def all_counted():
            return set(pool.map(total, [url] * 12)) == {sent}

        eventually(lambda: load_until(2))
        eventually(all_counted, 20)
        assert total(url, "choices_total") == total(url, "request_seconds_count") == sent
        assert {int(each.labels["pid"]) for each in samples(url, "price")} == workers
        os.kill(killed := min(workers), signal.SIGKILL)
        eventually(lambda: killed not in {int(each.labels["pid"]) for each in samples(url, "price")})
        assert all_counted()
        eventually(lambda: load_until(3))
        eventually(all_counted, 20)


def test_replicas_of_one_parent_on_their_own_ports_count_apart():
    ports = free_port(), free_port()
    code = f"""
import multiprocessing, signal, sys, wsgiref.simple_server
from {APP} import wsgi

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
serve = lambda port: wsgiref.simple_server.make_server("127.0.0.1", port, wsgi).serve_forever()
for port in {ports}:
    multiprocessing.get_context("fork").Process(target=serve, args=(port,), daemon=True).start()
signal.pause()
"""
    with running([sys.executable, "-c", code], ports[1]) as second:
        urls = f"http://127.0.0.1:{ports[0]}", second
        for url in (urls[0], urls[1], urls[1]):
            fetch(url)
        assert [total(url) for url in urls * 2] == [1, 2, 1, 2]


CHILDREN = """
import multiprocessing, sys
from tidewise import Agent

agent = Agent("batch", 5000, log=sys.argv[1])
knob = agent.knob("depth", [1, 2])

def work(number):
    with agent.job(), knob.choose(id=number):
        pass

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[2])
    child = context.Process(target=work, args=(20,))
    child.start()
    child.join()
    with context.Pool(2) as pool:  # leaving the block kills its workers
        pool.map(work, range(20))
"""


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_short_lived_children_log_every_decision(tmp_path, method):
    (tmp_path / "batch.py").write_text(CHILDREN)
    subprocess.run([sys.executable, tmp_path / "batch.py", tmp_path / "log.jsonl", method], check=True, timeout=120)
    logged = [json.loads(line)["id"] for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert sorted(map(int, logged)) == list(range(21))
