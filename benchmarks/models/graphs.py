"""GraphSAGE and DeepWalk on Cora, and PageRank beside NetworkX. DATA is a folder with `graph/cora/`."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import networkx as nx
import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.training.logs import write_csv
from tidewise.train.dispatch import train
from tidewise.train.job import Job
from tidewise.train.models.nodes.adjacency import Adjacency
from tidewise.train.models.nodes.pagerank import ranks


def gap(out, expected):
    found = pd.read_csv(out / "results.csv", index_col="node").score
    return (found - pd.Series(expected)).abs().max(skipna=False)


def cora(folder, out):
    runs = [
        train(Job("graphsage", folder, out, settings={"seed": seed}, threads=1)).quality.figures for seed in range(5)
    ]
    held, tested = ([run[name] for run in runs] for name in ("accuracy", "test_accuracy"))
    print(f"GraphSAGE: validation {np.mean(held):.4f}, test {np.mean(tested):.4f} ({min(tested)} to {max(tested)})")
    nodes = pd.read_csv(folder / "nodes.tsv", sep="\t")[["node", "words"]]
    nodes.to_csv(out / "words.csv", index=False)
    for model, words in (("deepwalk", None), ("graphsage", out / "words.csv")):
        figures = train(Job(model, folder / "edges.tsv", out, nodes=words, threads=1)).quality.figures
        print(f"{model}: AUC {figures['link_auc']:.4f} on the held-out links, which also chose the pass")
    edges = pd.read_csv(folder / "edges.tsv", sep="\t").to_numpy().tolist()
    for kind in (nx.DiGraph, nx.Graph):
        train(Job("pagerank", folder / "edges.tsv", out, settings={"directed": kind is nx.DiGraph}))
        exact = nx.pagerank(kind(edges), tol=1e-14, max_iter=1000)
        print(f"PageRank of a {kind.__name__}: within {gap(out, exact):.1e} of NetworkX's")


def timed(call, *arguments, **options):
    start_s = time.process_time()
    return call(*arguments, **options), time.process_time() - start_s


def speed(scratch, count):
    """A simulated graph with ten edges a node, whose targets follow a power law. NetworkX keeps its loose tolerance."""
    random, nodes = np.random.default_rng(0), count // 10
    sources, targets = (
        random.integers(nodes, size=count),
        random.permutation(nodes)[(nodes * random.random(count) ** 3).astype(int)],
    )
    file, small = (
        write_csv(pa.table({"src": sources[:n], "dst": targets[:n]}), scratch / f"{n}.csv") for n in (count, 99)
    )
    train(Job("pagerank", small, scratch / "ranks"))  # load the kernels
    outcome, whole_s = timed(train, Job("pagerank", file, scratch / "ranks"))
    ends = targets.astype(np.int32), sources.astype(np.int32)
    _, ours_s = timed(lambda: ranks(Adjacency.of(nodes, *ends, None, False), 0.85))
    graph, read_s = timed(
        nx.parse_edgelist,
        file.read_text().splitlines()[1:],
        delimiter=",",
        create_using=nx.DiGraph,
        nodetype=int,
        data=False,
    )
    _, peer_s = timed(nx.pagerank, graph)
    print(f"{count:,} edges in memory: {ours_s:.2f} s, NetworkX {peer_s:.1f} s, {peer_s / ours_s:.0f}x")
    peer_s += read_s
    print(f"from the file, with the model written: {whole_s:.2f} s, NetworkX {peer_s:.1f} s, {peer_s / whole_s:.0f}x")
    error = gap(scratch / "ranks", nx.pagerank(graph, tol=1e-15, max_iter=1000))
    print(f"{outcome.checkpoint.course.epochs} passes; within {error:.1e} of NetworkX's at a tight tolerance")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=("cora", "speed"))
    parser.add_argument("--edges", type=int, default=5_000_000)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if options.only != "speed":
            cora(options.data / "graph/cora", Path(scratch))
        if options.only != "cora":
            speed(Path(scratch), options.edges)


if __name__ == "__main__":
    main()
