import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from testbed.rig import Load
from tidewise.control.latencies import quantile_ms
from tidewise.controller.prometheus import QUERIES, Prometheus
from tidewise.lab.servers import free_port, running

ROOT = Path(__file__).parents[2]
real = pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus and promtool on PATH")


def vector(*samples):
    result = [{"metric": {"module": "ranker", **labels}, "value": [1.0, text]} for labels, text in samples]
    return httpx.Response(200, json={"status": "success", "data": {"resultType": "vector", "result": result}})


def refuse(_):
    raise httpx.ConnectError("refused")


FAULTS = {
    "nan": lambda _: vector(({"outcome": "on_time"}, "NaN")),
    "infinite": lambda _: vector(({}, "+Inf")),
    "empty": lambda _: vector(),
    "error": lambda _: httpx.Response(503, json={"status": "error", "error": "not ready"}),
    "a login page": lambda _: httpx.Response(200, text="<html>"),
    "gone": refuse,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_metrics_vanish_in_a_surge_and_tiers_do_not_snap_back(api, rig, fault):
    answers = {
        QUERIES["outcomes"]: [({"outcome": "on_time"}, "290"), ({"outcome": "late"}, "10")],
        QUERIES["buckets"]: [({"le": "0.05"}, "150"), ({"le": "0.1"}, "300"), ({"le": "+Inf"}, "300")],
        QUERIES["cores"]: [({}, "0.61")],
        QUERIES["served"]: [({"knob": "depth"}, "0.56")],
        QUERIES["top"]: [({"knob": "depth"}, "2.4")],
    }
    answer = [lambda request: vector(*answers.get(request.url.params["query"], [({}, "0.01")]))]
    client = httpx.AsyncClient(base_url="http://127.0.0.1", transport=httpx.MockTransport(lambda each: answer[0](each)))
    rig.parts["prometheus"] = prometheus = Prometheus(client)
    rig.start()
    (replica,) = rig.add(load=Load(rate=300))
    api.put("policies/ranker", json={"max_cpu": 0.6})

    def second():
        rig.wait(prometheus.poll(rig.now_s))
        rig.run(1)
        tiers, on_time = replica.lately()
        return sum(tiers) / len(tiers), on_time

    before, _ = [second() for _ in range(5)][-1]
    (row,) = api.get("modules").json()
    assert (row["rate"], row["cores"], row["stale"]) == (300, 0.61, False) and 90 < row["p99_ms"] <= 100
    sound, answer[0] = answer[0], FAULTS[fault]
    after = [second() for _ in range(37 if fault == "gone" else 8)]
    assert all(tier < 1.3 * before for tier, _ in after[:8]) and all(tier < 500 and ok > 0.99 for tier, ok in after)
    assert api.get("modules").json()[0]["stale"]
    assert ("TidewiseFeedbackStale" in api.get("alerts").text) == (fault == "gone")  # it takes 30 s
    if fault == "gone":
        rig.start()
        assert all(second() and not api.get("alerts").json()[0]["ended"] for _ in range(18))
        answer[0] = sound
        assert second() and second() and all(each["ended"] for each in api.get("alerts").json())


def test_a_slow_scrape_does_not_make_the_cpu_limit_ring(api, rig):
    rig.parts["prometheus"] = prometheus = Prometheus(httpx.AsyncClient())
    rig.start()
    (replica,) = rig.add(load=Load(rate=100))
    api.put("policies/ranker", json={"max_cpu": 0.4})
    (knob,), before, cores = replica.module.knobs, np.zeros(3), []
    for _ in range(6):
        for _ in range(10):
            prometheus._polled_s = rig.now_s
            rig.run(1)
        totals = np.array([replica.cpu_ms, knob.meter.spent_ms, knob.meter.full_ms])
        (cpu, served, top), before = ((totals - before) / 10_000).tolist(), totals
        seen = {"cores": {"": cpu}, "served": {"depth": served}, "top": {"depth": top}}
        prometheus._seen = {"ranker": {"outcomes": {"on_time": 100}, "price": {"": 0}, **seen}}
        cores.append(cpu)
    assert cores[0] > 0.7 and cores[2:] == pytest.approx([0.4] * 4, abs=0.04)


def test_a_percentile_of_nothing_is_unknown():
    assert quantile_ms({}, 0.99) is None and quantile_ms({3: 0.0}, 0.99) is None


@real
def test_a_real_prometheus_feeds_the_controller_and_answers_the_dashboard(tmp_path, start, until):
    service_port, port = free_port(), free_port()
    job = {"job_name": "a", "metrics_path": "/metrics/", "static_configs": [{"targets": [f"127.0.0.1:{service_port}"]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = f"--config.file={tmp_path}/prometheus.yml --storage.tsdb.path={tmp_path}/tsdb".split()
    service = [sys.executable, "-m", "uvicorn", "examples.service:app", "--port", str(service_port), "--no-access-log"]
    with running(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port, health="/-/ready") as url:
        controller = start("--prometheus", url)
        controller.api.put("policies/ranker", json={"max_cpu": 0.001})
        with running(service, service_port, {"TIDEWISE_CONTROLLER": controller.url}, "/search") as ranker:
            until(lambda: httpx.get(f"{ranker}/search").json()["depth"] == 25)
            until(lambda: httpx.get(f"{ranker}/search") and controller.api.get("modules").json()[0]["p99_ms"])
            assert not controller.api.get("modules").json()[0]["stale"]
            for panel in json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]:
                for target in panel["targets"]:
                    query = target["expr"].replace("$module", ".+").replace("$__rate_interval", "1m")
                    result = httpx.get(f"{url}/api/v1/query", params={"query": query}).json()["data"]["result"]
                    assert result or "scenario" in query, query


@real
@pytest.mark.parametrize(
    "command", ["check rules deploy/prometheus-rules.yml", "test rules tests/controller/rules_test.yml"]
)
def test_the_rules_pass_promtool(command):
    ended = subprocess.run(["promtool", *command.split()], cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
