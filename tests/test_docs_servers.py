"""The manual's examples that start a server, typed into a shell as they stand. Only the ports are others."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

from testbed.shop import purchases
from tests.test_docs import ROOT, blocks
from tests.train.logs import clicks, until
from tidewise.lab.servers import free_port, started

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="needs curl on PATH")
SERVERS = {"tidewise serve": (8000, "/healthz"), "tidewise controller": (8700, "/healthz"), "uvicorn": (8000, "/docs")}


@pytest.fixture
def typed(tmp_path, monkeypatch):
    """Runs a block's lines in turn, and returns what the last one printed. A server stays up until the test ends."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "*")
    ports = {8000: free_port(), 8700: free_port()}
    monkeypatch.setenv("TIDEWISE_CONTROLLER", "")

    def run(block):
        printed, lines = "", re.sub(r":(8000|8700)", lambda port: f":{ports[int(port[1])]}", block).replace("\\\n", "")
        for line in filter(None, (each.split(" #")[0].strip(" &") for each in lines.splitlines())):
            if line.startswith("export "):
                monkeypatch.setenv(*line.removeprefix("export ").split("="))
            elif server := next((name for name in SERVERS if name in line), None):
                port, health = ports[SERVERS[server][0]], SERVERS[server][1]
                stack.enter_context(started(["bash", "-c", f"exec env {line} --port {port}"], port, health=health))
            elif not line.startswith("pip "):
                ended = subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=300)
                assert not ended.returncode, (line, ended.stderr)
                printed = ended.stdout
        return printed

    with ExitStack() as stack:
        yield run


def test_the_quick_start(typed):
    _, serving, replaying, counting, *_ = blocks("quickstart", "")
    assert typed(serving) == blocks("quickstart", "text")[0].strip()
    assert "On time" in typed(replaying)
    assert typed(counting).count("tidewise_choices_total") == blocks("quickstart", "text")[2].count("\n")


def test_a_model_is_trained_again_restored_and_served(typed):
    for seed, lines in enumerate(["tidewise train deepfm clicks.csv --out model", blocks("retraining", "")[0]]):
        pd.DataFrame(clicks(300, seed)).rename(columns={"site": "user", "device": "ad"}).to_csv("new.csv", index=False)
        shutil.copy("new.csv", "clicks.csv")
        typed(lines)
    first, second = json.loads(typed(blocks("scoring", "")[0]))["scores"]
    assert 0 < first < 1 and 0 < second < 1 and Path("scores.csv").read_text().count("\n") == 301


def test_a_recommender_is_trained_and_served(typed):
    Path("exports").mkdir()
    pd.DataFrame(purchases(range(8)), columns=["user", "item", "time"]).to_csv("exports/0.csv", index=False)
    assert len(json.loads(typed(blocks("recommender", "")[0]))["items"]) == 5


def test_a_service_is_run_from_its_controller(typed, monkeypatch):
    typed(blocks("controller", "")[0])
    typed("export TIDEWISE_CONTROLLER=http://127.0.0.1:8700\ncurl http://127.0.0.1:8000/search")
    monkeypatch.setenv("TIDEWISE_TOKEN", Path("tidewise-controller/token").read_text().strip())
    monkeypatch.delenv("TIDEWISE_TOKEN_FILE")
    Path("policies.toml").write_text(blocks("policies", "toml")[0])
    typed("tidewise policy apply policies.toml")
    for before, after in (("100", "110"), ("110", "120")):
        monkeypatch.setenv("EDITOR", f"sed -i /^target_ms/s/{before}/{after}/")
        typed(blocks("policies", "")[0])
    assert json.loads(typed(blocks("api", "")[0]))["version"] == 4
    typed(blocks("operating", "")[0])
    assert "target_ms = 120" in typed("tidewise policy show")
    until(lambda: json.loads(typed("curl http://127.0.0.1:8000/search"))["depth"] == 100)
