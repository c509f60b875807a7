"""A graph model's bundle holds every node's result as its row, so scoring needs neither the graph nor PyTorch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.model import CHANCES, INPUT, RESULTS, SCORE, Bundle
from tidewise.contracts.output import Output
from tidewise.data.writing import class_columns, inert, vector_columns
from tidewise.train.export import graphs
from tidewise.train.export.bundle import bundle_with
from tidewise.train.models.nodes.reading import Graph


def publish_scores(out: Path, checkpoint: Checkpoint, graph: Graph, scores: Array) -> Bundle:
    """The file lists the highest first."""
    onnx = graphs.Graph(1, 1)
    onnx.output(SCORE, onnx.reshaped(INPUT))
    order = np.argsort(-scores, kind="stable")
    _write(out, graph, {SCORE: scores}, order[graph.items[order]])
    return _publish(out, checkpoint.model_copy(update={"spec": graph.single}), onnx, graph, scores[:, None])


def publish_chances(out: Path, checkpoint: Checkpoint, graph: Graph, chances: Array, classes: Sequence[str]) -> Bundle:
    onnx = graphs.Graph(1, len(classes))
    rows = onnx.reshaped(INPUT, len(classes))
    scored = onnx("Gather", rows, np.array([1], np.int64), axis=1) if len(classes) == 2 else rows
    onnx.output(SCORE, onnx.reshaped(onnx("GatherElements", scored, onnx("ArgMax", scored, axis=1), axis=1)))
    onnx.output(CHANCES, rows, len(classes))
    _write(out, graph, class_columns(chances, classes), np.flatnonzero(graph.items))
    return _publish(out, checkpoint.model_copy(update={"spec": graph.single}), onnx, graph, chances, tuple(classes))


def publish_vectors(out: Path, checkpoint: Checkpoint, graph: Graph, vectors: Array) -> Bundle:
    """As two towers that meet in a cosine."""
    onnx = graphs.Graph(2, vectors.shape[1])
    ends = [onnx("Gather", INPUT, np.array(place, np.int64), axis=1) for place in (0, 1)]
    onnx.output(SCORE, onnx("ReduceSum", onnx("Mul", *ends), np.array([1], np.int64), keepdims=0))
    for tower, end in zip(("user", "item"), ends, strict=True):
        onnx.output(tower, end, vectors.shape[1])
    _write(out, graph, vector_columns(vectors), np.flatnonzero(graph.items))
    return _publish(out, checkpoint.model_copy(update={"spec": graph.pair}), onnx, graph, vectors)


def _publish(
    out: Path, checkpoint: Checkpoint, onnx: graphs.Graph, graph: Graph, rows: Array, classes: tuple[str, ...] = ()
) -> Bundle:
    bundle = bundle_with(out, checkpoint, bytes(onnx), graph.keys, rows, classes=classes)
    bundle.publish(out)
    return bundle


def _write(out: Path, graph: Graph, columns: dict[str, Array], order: Array) -> None:
    table = pa.table({"node": inert(graph.names), **columns}).take(order)
    Output(out).write(RESULTS, lambda draft: csv.write_csv(table, draft, csv.WriteOptions(quoting_header="none")))
