"""PageRank by power iteration. Each worker owns a run of nodes, and their ranks pass through the parameter server."""

import math
import time
from collections.abc import Callable

import numpy as np

from tidewise._compiled import kernel
from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint, Course
from tidewise.features import index
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import EmbeddingStore
from tidewise.train.export.output import writing
from tidewise.train.export.quality import Quality
from tidewise.train.job import Job
from tidewise.train.loop.passes import refuse_launchers
from tidewise.train.models.nodes.adjacency import Adjacency
from tidewise.train.models.nodes.reading import read_graph
from tidewise.train.models.nodes.results import publish_scores
from tidewise.train.models.nodes.spreading import is_spread, spread
from tidewise.train.outcome import Outcome
from tidewise.train.settings import settings_of

TOLERANCE = 5e-7  # of the errors of all the ranks together
ADDING = {"dim": 1, "optimizer": "sgd", "lr": 1.0, "scale": 0.0}  # a table that subtracts what is pushed


def fit(job: Job, launcher: Group) -> Outcome | None:
    refuse_launchers(job)
    if job.mode != "sync" or job.spec or job.label:
        raise InputError("pagerank takes no --mode, --spec or --label")
    settings, graph = settings_of(job.settings), read_graph(job)
    with writing(job.out, graph.single):
        if job.epochs == 0:
            return None
        start_s, both_ways = time.monotonic(), graph.bipartite or not settings.directed
        into = Adjacency.of(len(graph.keys), graph.targets, graph.sources, graph.weights, both_ways)
        if is_spread(job):
            parts = spread(job, launcher, ADDING, _shared, into, settings.alpha, job.epochs)
            scores, passes = np.concatenate([own for own, _ in parts]), parts[0][1]
        else:
            scores, passes = ranks(into, settings.alpha, job.epochs, launcher)
        edges = len(into.neighbours)
        course = Course(epochs=passes, rows=passes * edges, seconds=time.monotonic() - start_s)
        checkpoint = Checkpoint(model=job.model, settings=settings.model_dump(), spec=graph.single, course=course)
        bundle = publish_scores(job.out, checkpoint, graph, scores)
    return Outcome(checkpoint, bundle, len(scores), 0, Quality({"nodes": len(scores), "edges": len(graph.sources)}))


def ranks(into: Adjacency, alpha: float, most: int | None = None, group: Group | None = None) -> tuple[Array, int]:
    """They add up to 1. `into` lists the nodes that link to each. Also returns the passes that it took."""
    return _iterate(into, _outgoing(into), alpha, most, group or Group(), lambda shares: shares)


def _shared(group: Group, store: EmbeddingStore, into: Adjacency, alpha: float, most: int | None) -> tuple[Array, int]:
    cuts = into.starts.searchsorted(np.arange(group.size) * into.starts[-1] / group.size)
    first, last = np.append(cuts, len(into.starts) - 1)[group.rank : group.rank + 2]
    span, own = slice(into.starts[first], into.starts[last]), np.arange(first, last)
    needed, places = index.distinct(np.concatenate([own, into.neighbours[span]]))
    part = Adjacency(
        into.starts[first : last + 1] - span.start, places[len(own) :].astype(np.int32), into.weights[span].copy()
    )
    held = np.zeros((len(own), 1), np.float32)

    def exchange(shares: Array) -> Array:
        store.push(own, held - shares[:, None])
        pulled = store.pull(needed)
        held[:] = pulled[: len(own)]
        return pulled[:, 0].copy()

    return _iterate(part, _outgoing(into)[first:last], alpha, most, group, exchange)


def _iterate(
    into: Adjacency, outgoing: Array, alpha: float, most: int | None, group: Group, exchange: Callable[[Array], Array]
) -> tuple[Array, int]:
    """`exchange` takes what this worker's nodes give along each link, and returns that of the nodes that they need."""
    count = group.sum(len(outgoing))[0]
    own, ends = np.full(len(outgoing), 1 / count), np.flatnonzero(outgoing == 0)
    per_link = np.divide(1, outgoing, out=np.zeros(len(own)), where=outgoing > 0)
    most, passes, change = most or math.ceil(math.log(TOLERANCE / 2) / math.log(alpha)), 0, math.inf
    while True:
        stuck, change, stopping = group.sum(own[ends].sum(), change, group.stopping.is_set())
        if stopping:
            raise InterruptedError("stopped; pagerank keeps no checkpoint")
        if passes == most or change * alpha / (1 - alpha) < TOLERANCE:
            return own, passes
        shares = exchange((own * per_link).astype(np.float32))
        change, passes = _gather(*into, shares, alpha, (1 - alpha + alpha * stuck) / count, own), passes + 1


def _outgoing(into: Adjacency) -> Array:
    return _totals(into.neighbours, into.weights, len(into.starts) - 1)


@kernel
def _totals(neighbours: Array, weights: Array, count: int) -> Array:
    totals = np.zeros(count)
    for at in range(len(neighbours)):
        totals[neighbours[at]] += weights[at] if len(weights) else 1.0
    return totals


@kernel
def _gather(
    starts: Array, neighbours: Array, weights: Array, shares: Array, alpha: float, base: float, own: Array
) -> float:
    """Replace the ranks in `own`. Returns how far they moved in all."""
    change = 0.0
    for node in range(len(own)):
        total = 0.0
        for at in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            share = shares[np.uint64(neighbours[at])]
            total += share * weights[at] if len(weights) else share
        change += abs(base + alpha * total - own[node])
        own[node] = base + alpha * total
    return change
