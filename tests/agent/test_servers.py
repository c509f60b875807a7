"""The agent in real servers. These check what it does; how well is for the benchmarks."""

import json
import os
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import start_http_server
from prometheus_client.parser import text_string_to_metric_families

from testbed.trial import load, service
from tests.agent.probes import eventually
from tidewise.agent.measure.clocks import socket_wait_ms
from tidewise.lab.servers import fetch, free_port, running


def test_the_kernel_tells_how_long_a_request_waited_to_be_accepted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        time.sleep(0.2)  # an idle connection is no backlog
        sent_s = time.perf_counter()
        client.send(b"GET")
        time.sleep(0.1)
        with server.accept()[0] as connection:
            assert 80 < socket_wait_ms(connection) < 1000 * (time.perf_counter() - sent_s) + 10
    one, other = socket.socketpair()
    with one, other:
        assert socket_wait_ms(one) is None


@pytest.mark.parametrize(
    "shape",
    [{}, {"server": "uvicorn --loop uvloop"}, {"style": "threads", "native": True}, {"server": "gunicorn"}],
    ids=["asyncio", "uvloop", "threads", "gunicorn"],
)
def test_tiers_fall_by_value_in_a_surge_and_come_back(shape):
    with service(top_ms=24, shed=False, **shape) as url:
        trial = load(url, [(150, 2)], timeout_s=60)
        eventually(lambda: json.loads(fetch(f"{url}/?value=1")) == [800])
    surge, valuable = trial.run.planned_s > 0.5, trial.values > np.median(trial.values)
    assert trial.run.served.all()
    assert trial.gains[surge & ~valuable].mean() < trial.gains[surge & valuable].mean() < 0.97


def test_forked_workers_count_their_own_and_take_their_gauges_with_them(tmp_path):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "--preload",
        "-w",
        "2",
        "-b",
        f"127.0.0.1:{port}",
        "tests.agent.apps.forked:app",
    ]
    with running(command, port, {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path), "LOG": str(tmp_path / "log")}) as url:

        def samples(name):
            families = text_string_to_metric_families(fetch(url + "/metrics").decode())
            return [sample for family in families for sample in family.samples if sample.name == f"tidewise_{name}"]

        def priced():
            return {int(sample.labels["pid"]) for sample in samples("price")}

        with ThreadPoolExecutor(4) as pool:
            workers = set(map(int, pool.map(fetch, [url] * 100)))
        eventually(lambda: sum(sample.value for sample in samples("choices_total")) == 101 and priced() >= workers)
        killed = workers.pop()
        os.kill(killed, signal.SIGKILL)
        eventually(lambda: killed not in priced())
        assert sum(sample.value for sample in samples("choices_total")) == 101
    ids = [json.loads(line)["id"] for line in (tmp_path / "log").read_text().splitlines()]
    assert len(ids) == len(set(ids)) == 101


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on PATH")
def test_prometheus_scrapes_the_agent(new_agent, tmp_path):
    awkward = 'a "knob"\nof \\ ours'
    with new_agent().knob(awkward, [1, 2]).choose():
        pass
    exporter, _ = start_http_server(0, "127.0.0.1")
    job = {
        "job_name": "agent",
        "scrape_interval": "200ms",
        "static_configs": [{"targets": [f"127.0.0.1:{exporter.server_port}"]}],
    }
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    port = free_port()
    flags = (
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address=127.0.0.1:{port}",
    )
    with exporter, running(["prometheus", "--log.level=error", *flags], port, health="/-/ready") as url:
        series = eventually(
            lambda: json.loads(fetch(url + "/api/v1/query?query=tidewise_choices_total"))["data"]["result"]
        )
        exporter.shutdown()
    assert {each["metric"]["tier"]: each["value"][1] for each in series if each["metric"]["knob"] == awkward} == {
        "1": "0",
        "2": "1",
    }
