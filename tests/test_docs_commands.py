"""The manual's commands, run as they stand on small files of the names that they use."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from testbed.shop import ITEMS, USERS, purchases
from tests.test_docs import ROOT, commands
from tests.train.logs import clicks, graded

NEED_MORE = ("--follow", "--workers", "--mesh", "--address", "serve", "mine.json")
"""Commands that never end, start many processes or need an edit by the reader. Other tests run them."""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("clicks", "exports"):
        (folder / name).mkdir()
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "tests/stored/decisions/decisions.jsonl", folder)
    shutil.copy(ROOT / "tests/stored/decisions/outcomes.csv", folder / "sales.csv")
    log, items = pd.DataFrame(clicks(300)), pd.DataFrame({"item": [f"i{at}" for at in range(ITEMS)]})
    shop = pd.DataFrame(purchases(range(8)), columns=["user", "item", "time"])
    tables = dict.fromkeys(["clicks.csv", "new.csv", "clicks/0.csv", "monday.csv"], log) | {
        "funnel.csv": log.assign(converted=log["click"].where(log.index % 2 == 0, "0")),
        "tuesday.csv": pd.DataFrame(clicks(300, seed=1)),
        "views.csv": log.rename(columns={"tags": "history"}),
        "judged.csv": pd.DataFrame(graded(40)).rename(columns={"qid": "search_id"}),
        "ratings.csv": (ratings := shop.assign(rating=1 + shop.index % 5)[["user", "item", "rating", "time"]]),
        "orders.csv": pd.DataFrame({"order_id": shop["user"] + shop["time"], "product_id": shop["item"]}),
        "exports/0.csv": shop.assign(revenue=1 + shop.index % 3, store=shop.index % 2, device="web"),
        "products.csv": items.assign(aisle=items.index // 6),
        "in_stock.csv": items,
        "members.csv": pd.DataFrame({"user": [f"u{at}" for at in range(USERS)], "plan": "basic"}),
        "edges.csv": pd.DataFrame(
            [(at, (at + step) % 60) for at in range(60) for step in (2, 4)], columns=["src", "dst"]
        ),
        "nodes.csv": pd.DataFrame({"id": range(60), "size": [1, 2, 3] * 20, "label": ["yes", "no"] * 30}),
    }
    for name, table in tables.items():
        table.to_csv(folder / name, index=False)
    for name, table in {"day_0.tsv": log, "u.data": ratings}.items():
        table.to_csv(folder / name, sep="\t", index=False, header=False)
    return folder


@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("plan", "plan.html"),
        ("capacity", "capacity.html"),
        ("curves", "curves.json"),
        ("features", "model/spec.json"),
        ("logs", "model/report.html"),
        ("training", "small/report.html"),
        ("targets", "model/report.html"),
        ("models", "scores.csv"),
        ("graphs", "vectors.csv"),
        ("recommender", "slates.csv"),
        ("simulate", "chain.html"),
    ],
)
def test_a_pages_commands_run_in_turn(tidewise, files, tmp_path, monkeypatch, page, written):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    if page == "targets":
        shutil.copy("funnel.csv", "clicks.csv")
    for words in commands(page)[: 1 if page == "curves" else None]:
        if not set(words) & set(NEED_MORE):
            status, _, error = tidewise(*words)
            assert status == 0, (words, error)
    assert Path(written).stat().st_size
