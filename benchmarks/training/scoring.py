"""A served `deepfm` beside eager PyTorch, on one thread: from a batch's IDs to its scores."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.training import logs
from tidewise.contracts.arrays import read_arrays
from tidewise.contracts.checkpoint import DENSE, checkpoints, table_files
from tidewise.data.stream.log import Log
from tidewise.data.stream.parsing import Parser
from tidewise.features import index
from tidewise.scoring.scorer import Scorer
from tidewise.train.job import Job
from tidewise.train.models.predictor import Predictor
from tidewise.train.runners.fitting import fit
from tidewise.train.settings import Settings

ROWS, SCORED = 400_000, 50_000


def rate(score, batches, size):
    best = np.inf
    for _ in range(5):
        start = time.process_time()
        for batch in batches:
            score(batch)
        best = min(best, time.process_time() - start)
    return len(batches) * size / best


@torch.inference_mode()
def compare(folder, bundle, data):
    """PyTorch is handed row numbers. The scorer gets 64-bit keys, and looks them up itself."""
    (checkpoint,) = checkpoints(folder)
    learner, table = Predictor("deepfm", bundle.spec, Settings(), 1), read_arrays(table_files(checkpoint)[0])
    learner.restore(read_arrays(checkpoint / DENSE))
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(np.vstack([0 * table["rows"][:1], table["rows"]])))
    network, exact, served = learner.network.eval(), Scorer(folder, bundle, float32=True), Scorer(folder, bundle)
    tokens = exact.transform(Parser(bundle.spec)(next(Log(data, bundle.spec.columns).blocks()), np.arange(SCORED)))
    ids = torch.from_numpy(1 + index.find(index.index_of(table["keys"].copy()), tokens.keys).reshape(SCORED, -1))

    def eager(batch):
        return network(embedding(batch)).sigmoid()

    print(f"largest difference from the trained scores in float32: {abs(eager(ids).numpy() - exact(tokens)).max():.1e}")
    for size in (1, 32, 256, 2048):
        firsts = range(0, min(SCORED - size, 3000 * size), size)
        theirs = rate(eager, [ids[first : first + size] for first in firsts], size)
        ours = [rate(each, [tokens.between(at, at + size) for at in firsts], size) for each in (exact, served)]
        print(
            f"batch {size:4}: PyTorch {theirs:9,.0f} rows/s; float32 {ours[0]:9,.0f} ({ours[0] / theirs:.1f}x); "
            f"{'int8' if served.int8 else 'no int8'} {ours[1]:9,.0f} ({ours[1] / theirs:.1f}x)"
        )


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with TemporaryDirectory() as scratch:
        data = logs.write_csv(logs.clicks(ROWS), Path(scratch, "clicks.csv"))
        outcome = fit(Job("deepfm", data, Path(scratch, "model"), epochs=1))
        print(f"AUC lost in int8: {outcome.quality.figures['int8_auc_loss']:.5f}")
        compare(Path(scratch, "model"), outcome.bundle, data)


if __name__ == "__main__":
    main()
