"""Each example, on the server that it names."""

import json
import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import huggingface_hub
import pytest
from fastapi.testclient import TestClient

from examples import worker
from examples.service import app
from tests.agent.probes import eventually
from tidewise.lab.servers import free_port, running

ROOMY = {"TARGET_MS": "20000"}  # so that a busy machine takes no tier away


def test_the_example_service_answers_and_exports_metrics():
    def served():  # other tests' agents have the same name
        text = client.get("/metrics").text
        return float(re.search(r'tidewise_choices_total{knob="depth",module="ranker",tier="800"} (\S+)', text)[1])

    with TestClient(app) as client:
        before = served()
        assert client.get("/search?worth=3").json()["depth"] == 800
        assert served() == before + 1


@contextmanager
def recall():
    port = free_port()

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    variables = {**os.environ, **ROOMY, "RECALL": f"127.0.0.1:{port}"}
    with subprocess.Popen([sys.executable, "-m", "examples.chain.recall"], env=variables) as process:
        try:
            eventually(listens, 60)
            yield variables["RECALL"]
        finally:
            process.kill()


@pytest.mark.parametrize("threads", [1, 4])
def test_a_deadline_goes_from_uvicorns_workers_through_grpc_to_gunicorn(threads):
    rank_port, port = free_port(), free_port()
    gunicorn = f"-m gunicorn examples.chain.rank:app -b 127.0.0.1:{rank_port} --threads {threads}"
    uvicorn = f"-m uvicorn examples.chain.gateway:app --workers 2 --port {port} --no-access-log"
    with (
        recall() as address,
        running([sys.executable, *gunicorn.split()], rank_port, ROOMY) as rank,
        running([sys.executable, *uvicorn.split()], port, {**ROOMY, "RECALL": address, "RANK": rank}) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        calm = [client.get("/slate").json() for _ in range(5)][-1]
        timed = client.get("/slate", headers={"grpc-timeout": "3S"}).json()
        expired = client.get("/slate", headers={"grpc-timeout": "1n"}).json()
    assert (calm["found"], calm["ranked"], len(calm["items"])) == (800, 200, 10)
    assert 0 < timed["recall_left_ms"] < 3000 and 0 < timed["rank_left_ms"] < 3000 < calm["rank_left_ms"]
    assert (expired["found"], expired["ranked"], expired["rank_left_ms"]) == (50, 25, 0)


def test_the_worker_serves_every_message_and_the_valuable_better():
    served = worker.main()
    passes = {worth: sum(tier * count for (each, tier), count in served.items() if each == worth) for worth in (1, 20)}
    assert served.total() == 500
    assert passes[20] / 100 > passes[1] / 400


def test_search_reranks_with_a_cross_encoder_unless_there_is_no_time():
    try:
        huggingface_hub.hf_hub_download("cross-encoder/ms-marco-MiniLM-L6-v2", "model.safetensors")
    except OSError:
        pytest.skip("needs the cross-encoder from Hugging Face")
    port = free_port()
    with (
        running([sys.executable, "-m", "uvicorn", "examples.rerank:app", "--port", str(port)], port, ROOMY) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        calm, hurried = (
            client.get("/search?q=how+do+bees+talk", headers=headers).json() for headers in ({}, {"grpc-timeout": "1n"})
        )
    assert calm["reranked"] == 32 and "dancing" in calm["passages"][0]
    assert hurried["reranked"] == 0 and "dancing" not in hurried["passages"][0]


def test_the_example_topology_rides_its_surge_and_its_fault(tidewise, in_chromium, tmp_path):
    status, out, _ = tidewise("simulate", "examples/chain.toml", "--json", "--report", tmp_path / "report.html")
    assert status == 0
    assert all(each["on_time"] > 0.99 and each["value"] > 0.9 for each in json.loads(out)["scenarios"].values())
    assert "profile.days: 20 times slower" in in_chromium(tmp_path / "report.html")
