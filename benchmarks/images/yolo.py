"""The detector's loss and its whole step on receipts at 608x608, beside the full loss and one shared input queue."""

import argparse
import time
from contextlib import nullcontext
from itertools import islice, product
from pathlib import Path

import numpy as np
import torch
from torch import distributed

from benchmarks.images.receipts import as_labels, receipts
from tidewise.train.loading.ahead import Ahead
from tidewise.vision.text.canvas import batches
from tidewise.vision.text.loss import ignored_in_blocks, ignored_in_full, yolo_loss
from tidewise.vision.text.training import BATCH, QUEUED, Learner, anchors_of, labelled_source
from tidewise.vision.workers import Workers

SIDE, WARM_STEPS = 608, 2
LOSSES = {"full": ignored_in_full, "cheap": ignored_in_blocks}


def loss_ms(network, stream):
    """Forward and backward, from the logits, in CPU time."""
    spent = dict.fromkeys(LOSSES, 0.0)
    for count, (pixels, truth) in enumerate(stream, 1):
        with torch.no_grad():
            logits = [grid.requires_grad_() for grid in network(torch.from_numpy(pixels))]
        for name, ignoring in LOSSES.items():
            start_s = time.thread_time()
            torch.autograd.grad(yolo_loss(logits, network.anchors, truth, ignoring), logits)
            spent[name] += ((time.thread_time() - start_s) * 1000 - spent[name]) / count
    return spent


def handed_out(ready, group):
    """The first worker's reader makes everybody's batches."""
    while True:
        own = [None]
        distributed.scatter_object_list(own, list(islice(ready, group.size)) if ready else None)
        yield own[0]


def measure(group, labelled, steps, rounds):
    source, times = labelled_source(labelled, SIDE), {}
    anchors = anchors_of(source, SIDE, 4 * len(labelled))  # which also decodes the pictures
    for turn, queue, loss in product(range(rounds), ("shared", "own"), LOSSES):
        learner = Learner(anchors, group, LOSSES[loss])
        stream = batches(source, SIDE, BATCH, np.random.default_rng([group.rank, turn]))
        with nullcontext() if queue == "shared" and group.rank else Ahead(stream, QUEUED) as reader:
            ready = handed_out(reader and iter(reader), group) if queue == "shared" else reader
            ends = [(learner.step(*batch, 0.1), time.perf_counter())[1] for batch in islice(ready, WARM_STEPS + steps)]
        times.setdefault((loss, queue), []).extend(np.diff(ends[WARM_STEPS - 1 :]) * 1000)
    return times, loss_ms(learner.network, islice(batches(source, SIDE, BATCH, np.random.default_rng(0)), steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    times, losses = Workers(2).run(measure, as_labels(receipts(options.data)[0]), options.steps, options.rounds)
    print(
        f"Loss: full {losses['full']:.0f} ms, cheap {losses['cheap']:.1f} ms ({losses['full'] / losses['cheap']:.1f}x)"
    )
    for (loss, queue), each in times.items():
        gain = np.mean(times["full", "shared"]) / np.mean(each)
        print(f"Step, {loss} loss, {queue} queue: {np.mean(each):.0f} ms ({gain:.2f}x)")


if __name__ == "__main__":
    main()
