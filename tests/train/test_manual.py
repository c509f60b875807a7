"""The examples of docs/models.md, graphs.md and tuning.md. A mesh and a federation have tests of their own."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from tests.test_docs import blocks, commands, run
from tests.train.logs import clicks, write
from tests.train.models.test_graphs import communities
from tidewise import Agent
from tidewise.contracts.spec import Feature


@pytest.mark.parametrize("page", ["models", "graphs", "tuning"])
def test_the_commands_run(tidewise, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    write(Path("clicks.csv"), clicks(300))
    write(Path("views.csv"), [{"click": n % 2, "item": f"i{n % 5}", "history": f"i1|i{n % 3}"} for n in range(30)])
    write(Path("nodes.csv"), [{"node": f"n{n}", "label": n % 3} for n in range(30)])
    write(Path("orders.csv"), [{"order_id": n // 3, "product_id": n % 7} for n in range(30)])
    communities(Path("edges.csv"), 30, 100)
    for words in commands(page):
        quick = ["--threads", 1, *["--epochs", 2] * ("--epochs" not in words and page != "tuning")]
        if "--mesh" not in words:
            status, _, error = tidewise(*words, *quick * (words[0] != "predict"))
            assert status == 0, (words, error)
    if page == "tuning":
        curves = json.loads(Path("tiers/curves.json").read_text())
        curves |= {"tiers": ["trial-4", "trial-0"], "overall": {"values": [0.5, 1], "costs": [1, 2]}}  # costs vary
        Path("tiers/curves.json").write_text(json.dumps(curves))
        names = {"agent": Agent("ranker", 100), "worth": 1, "rows": [3], "score_with": defaultdict(lambda: sum)}
        assert run(page, 0, **names).tier == "trial-0"


def test_the_history_feature_is_valid():
    assert Feature.model_validate_json(blocks("models", "json")[0]).fields == 100
