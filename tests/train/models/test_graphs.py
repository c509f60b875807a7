import csv
import gzip
import json

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.train.logs import predicted, write
from tidewise.train.dispatch import train
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job
from tidewise.train.models.nodes.adjacency import Adjacency, sample, walks
from tidewise.train.models.nodes.pagerank import ranks
from tidewise.train.outcome import StoppedError

ONE = "--threads", 1, "--json"


def communities(path, nodes=150, edges=900, seed=0):
    """Node n belongs to community n % 3, as do nineteen in twenty of its neighbours."""
    random = np.random.default_rng(seed)
    sources = random.integers(nodes, size=edges)
    targets = 3 * random.integers(nodes // 3, size=edges) + (sources + (random.random(edges) < 0.05)) % 3
    return write(path, [{"src": f"n{a}", "dst": f"n{b}"} for a, b in zip(sources, targets, strict=True)])


def results(out, name="results.csv"):
    with (out / name).open(newline="") as file:
        return list(csv.DictReader(file))


def vectors(out):
    return {row.pop("node"): np.array(list(row.values()), float) for row in results(out)}


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 7)] * 2, st.integers(0, 3)), min_size=1), st.booleans(), st.booleans())
def test_pagerank_is_networkxs_with_loops_repeats_dead_ends_and_weights(edges, weighted, directed):
    graph = [[nx.Graph, nx.DiGraph], [nx.MultiGraph, nx.MultiDiGraph]][weighted][directed]()
    graph.add_nodes_from(range(8))
    graph.add_weighted_edges_from((a, b, weight if weighted else 1) for a, b, weight in edges)
    sources, targets, weights = np.array(edges, np.int32).T.copy()
    into = Adjacency.of(8, targets, sources, weights.astype(float) if weighted else None, not directed)
    np.testing.assert_allclose(
        ranks(into, 0.85)[0], list(nx.pagerank(graph, tol=1e-12, max_iter=999).values()), atol=1e-6
    )


@pytest.mark.parametrize(
    "text",
    [
        "src,dst\n1,2\n2,3\n1,3\n",
        "# A graph\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n1\t3\n",
        "1 2\r\n2  3\r\n\r\n1 3",
        "% comment\nsource target\n1 2\n2 3\n1 3\n",
        "\ufeffLinks;\n\nTo;FROM\n2;1\n3.0;2\n3;1\n",
        "citing,cited\n1,2\n2,3\n1,3\n1,3\n",
        "to_id,from_id\n2,1\n3,2\n3,1\n",
        "Unnamed: 0,ToNodeId,FromNodeId\n0,2,1\n1,3,2\n2,3,1\n",
        "cited_paper,citing_paper,year\n2,1,1999\n3,2,2001\n3,1,2001\n",
        "%%MatrixMarket matrix coordinate pattern general\n% by a test\n3 3 3\n1 2\n2 3\n1 3\n",
        "1 2 {}\n2 3 {'colour': 'red'}\n1 3 {}\n",
        "1 2 {'weight': 2.5}\n2 3 {}\n1 3 {'a': 1, 'weight': np.float64(2.5)}\n",
        "1::2\n2::3\n1::3\n",
        "1,2,0.5\n2,3,7\n1,3,0.5\n",
        '{"src": 1, "dst": 2}\n{"src": 2, "dst": 3}\n{"src": "1", "dst": 3}\n',
    ],
)
def test_an_edge_list_in_any_spelling_gives_the_same_ranks(tidewise, tmp_path, text):
    (edges := tmp_path / "edges.gz").write_bytes(gzip.compress(text.encode()))
    assert tidewise("train", "pagerank", edges, "--out", tmp_path / "m")[0] == 0
    scores = predicted(tidewise, tmp_path / "m", write(tmp_path / "nodes.csv", [{"ID": n} for n in (3, 1, "new", 2)]))
    np.testing.assert_allclose(scores, [0.520869, 0.197580, 0, 0.281551], atol=1e-6)
    assert [float(row["node"]) for row in results(tmp_path / "m")] == [3, 2, 1]


@pytest.mark.parametrize(
    ("edges", "nodes", "why"),
    [
        ("a,b\nb,c\n", "", "seems to begin with an edge"),
        ("ann,bob\ncy,dee\n", "", "pass --columns src,dst"),
        ("%%MatrixMarket matrix coordinate real general\n3 3 2\n1 2 1\n", "", "was it cut short?"),
        ("src,dst\n1,2\n10,11\n", "node,label\n01,a\n02,b\n10,a\n11,b\n", "'01' where they have '1'"),
        ("src,dst\n1,2\n", "node,label\nx,a\ny,b\n", "do not match the edges'"),
        ("src,dst\na,b\nc,\n", "", "line 3: dst is empty"),
        ("src,dst,weight\na,b,1\nb,c,-1\n", "", "line 3: expected a weight"),
        ("x,y,z\na,b,c\n", "", "name an edge's two ends"),
        ("src,dst\n", "", "has no edges"),
        ("src,dst\na,b\n", "node,label\na,1\nb,0\na,0\n", "line 4: this node has a row already"),
        ("src,dst\na,b\n", "node,label\na,x\nb,X\n", "is 'x' in every node"),
    ],
)
def test_a_bad_graph_is_refused_before_any_work(tidewise, tmp_path, edges, nodes, why):
    (folder := tmp_path / "graph").mkdir()
    for name, text in filter(all, (("edges.csv", edges), ("nodes.csv", nodes))):
        (folder / name).write_text(text)
    status, _, error = tidewise("train", "graphsage", folder, "--out", tmp_path / "m", "--holdout", 0)
    assert status == 2 and why in error and not (tmp_path / "m").exists()


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("ann,bob\nbob,ann\nbob,cy\ncy,bob\n", ["--columns", "src,dst"]),
        ("one,other\nann,bob\nbob,ann\nbob,cy\ncy,bob\n", ["--columns", "one,other"]),
        ("1 2 9 1999\n2 1 9 1999\n2 3 9 2001\n3 2 9 2001\n", ["--columns", "src,dst,weight,year"]),
        ("%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 4\n3 2 4\n", []),
    ],
)
def test_no_edge_is_lost_or_made_up(tidewise, tmp_path, text, flags):
    (edges := tmp_path / "edges").write_text(text)
    status, out, _ = tidewise("train", "pagerank", edges, "--out", tmp_path / "m", "--json", *flags)
    assert status == 0 and json.loads(out).items() >= {"nodes": 3, "edges": 4}.items()
    assert [float(row["score"]) for row in results(tmp_path / "m")] == pytest.approx([0.4865, 0.2568, 0.2568], abs=1e-4)


def test_nodes_are_named_by_the_column_that_the_edges_use(tidewise, tmp_path):
    nodes = [{"name": f"Paper {node}", "year": node % 7, "paper": f"n{node}"} for node in range(150)]
    files = communities(tmp_path / "edges.csv"), "--nodes", write(tmp_path / "nodes.csv", nodes)
    assert json.loads(tidewise("train", "pagerank", *files, "--out", tmp_path / "m", "--json")[1])["nodes"] == 150
    assert predicted(tidewise, tmp_path / "m", tmp_path / "nodes.csv").sum() == pytest.approx(1)


def test_a_nodes_name_stays_text_in_a_spreadsheet(tidewise, tmp_path):
    edges = write(tmp_path / "edges.csv", [{"src": "=1+1", "dst": -5}, {"src": -5, "dst": 'a,"b'}])
    tidewise("train", "pagerank", edges, "--out", tmp_path / "m")
    assert [row["node"] for row in results(tmp_path / "m")] == ['a,"b', "-5", "'=1+1"]


def test_samples_are_even_and_distinct_and_walks_follow_the_weights():
    star = Adjacency.of(9, np.zeros(8, np.int32), np.arange(1, 9, dtype=np.int32), np.arange(8.0), True)
    hubs = np.zeros(1, np.int64)
    drawn = [sample(star.starts, star.neighbours, hubs, hubs + 8, 3, seed)[0] for seed in range(2000)]
    assert all(len(set(each)) == len(each) for each in drawn)
    np.testing.assert_allclose(np.bincount(np.concatenate(drawn), minlength=9) / 2000, [0, *[3 / 8] * 7, 0], atol=0.04)
    paths = walks(*star[:2], np.append(0, star.weights.cumsum()), hubs.repeat(4000), 3, np.arange(4000))
    np.testing.assert_allclose(np.bincount(paths[:, 1])[1:] / 4000, np.arange(8) / 28, atol=0.02)


@pytest.mark.parametrize("model", ["deepwalk", "graphsage"])
def test_linked_nodes_get_near_vectors_and_score_alike_after_export(tidewise, tmp_path, model):
    edges, out = communities(tmp_path / "edges.csv"), tmp_path / "m"
    status, text, _ = tidewise("train", model, edges, "--out", out, "--set", "dim=8", "--epochs", 15, *ONE)
    assert status == 0 and json.loads(text)["link_auc"] > 0.72  # a third of the strangers are of the same community
    pairs, learned = [(a, b) for a in range(6) for b in range(30, 60)], vectors(out)
    scores = predicted(
        tidewise, out, write(tmp_path / "pairs.csv", [{"src": f"n{a}", "dst": f"n{b}"} for a, b in pairs])
    )
    np.testing.assert_allclose(scores, [learned[f"n{a}"] @ learned[f"n{b}"] for a, b in pairs], atol=1e-5)
    same = np.array([a % 3 == b % 3 for a, b in pairs])
    assert scores[same].mean() > scores[~same].mean() + 0.3


def test_baskets_give_item_vectors_for_retrieval(tidewise, tmp_path):
    random, out = np.random.default_rng(0), tmp_path / "m"
    rows = [{"order_id": b, "product_id": 4 * random.integers(10) + b % 4} for b in range(200) for _ in range(4)]
    tidewise("train", "deepwalk", write(tmp_path / "orders.csv", rows), "--out", out, "--holdout", 0, *ONE)
    items = predicted(tidewise, out, write(tmp_path / "items.csv", [{"item": n} for n in range(40)]), "--tower", "item")
    assert ((items @ items.T - np.eye(40)).argmax(1) % 4 == np.arange(40) % 4).all() and len(results(out)) == 40


def test_graphsage_labels_nodes_by_their_neighbours_and_a_grown_graph_without_learning(tidewise, tmp_path):
    random, out, names = np.random.default_rng(0), tmp_path / "m", ["ant", "bee", "cat"]
    nodes = [
        {
            "id": f"n{n}",
            "hint": f"h{n % 3 if random.random() < 0.4 else random.integers(3)}",
            "class": names[n % 3],
            "split": ("train", "val", "test")[min(n // 45, 2)],
        }
        for n in range(150)
    ]
    command = "train", "graphsage", communities(tmp_path / "edges.csv"), "--out", out, "--epochs", 25, "--resume", *ONE
    status, text, _ = tidewise(*command, "--nodes", write(tmp_path / "nodes.csv", nodes))
    assert status == 0 and json.loads(text)["test_accuracy"] > 0.85  # the hint alone is right for three in five
    with (tmp_path / "edges.csv").open("a") as file:
        file.writelines(f"new,n{n}\n" for n in range(1, 20, 3))
    assert json.loads(tidewise(*command, "--nodes", tmp_path / "nodes.csv")[1])["rows"] == json.loads(text)["rows"]
    asked = write(tmp_path / "asked.csv", [{"node": name} for name in ("n0", "new", "unknown")])
    tidewise("predict", out, asked, "--out", out / "scores.csv")
    assert [row["label"] for row in results(out, "scores.csv")] == ["ant", "bee", ""]
    assert results(out, "scores.csv")[0]["score"] == results(out)[0]["score"]


@pytest.mark.parametrize("model", ["deepwalk", "graphsage"])
def test_a_stopped_training_goes_on_as_if_nothing_happened(tidewise, tmp_path, model):
    edges, launcher, flags = (
        communities(tmp_path / "edges.csv", 30, 100),
        Group(),
        ("--epochs", 3, "--holdout", 0, *ONE),
    )
    tidewise("train", model, edges, "--out", tmp_path / "whole", *flags)
    launcher.stopping.set()
    with pytest.raises(StoppedError):
        train(Job(model, edges, tmp_path / "cut", holdout=0, threads=1), launcher)
    assert "Going on" in tidewise("train", model, edges, "--out", tmp_path / "cut", "--resume", *flags)[2]
    np.testing.assert_allclose(*(list(vectors(tmp_path / name).values()) for name in ("whole", "cut")), atol=1e-6)
