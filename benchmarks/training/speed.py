"""From a file to a model, in whole processes: `lr` beside Vowpal Wabbit, `deepfm` beside plain PyTorch, and workers."""

import argparse
import json
import math
import subprocess
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.training import logs
from benchmarks.training.peak import show_share
from tidewise.train.export.roc import auc
from tidewise.train.settings import Settings

TEST_ROWS, ROUNDS = 200_000, 3
FLOAT32 = "--set", "bf16=false"


def timed(*arguments):
    start = time.perf_counter()
    ended = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return time.perf_counter() - start, ended.stdout


def ours(model, folder, labels, *flags, data="train.csv"):
    took_s, out = timed(
        "tidewise", "train", model, folder / data, "--out", folder / "m", "--epochs", 1, "--json", *flags
    )
    timed("tidewise", "predict", folder / "m", folder / "test.csv", "--out", folder / "scores.csv")
    return took_s, json.loads(out), auc(labels, np.loadtxt(folder / "scores.csv", skiprows=1))


def fastest(*contenders):
    """Each one's best result, which begins with its time. They take turns, so that a slow spell falls on all."""
    rounds = [[run() for run in contenders] for _ in range(ROUNDS)]
    return [min(results, key=lambda result: result[0]) for results in zip(*rounds, strict=True)]


def lr(folder, train, test, labels):
    logs.write_vw(train, folder / "train.vw"), logs.write_vw(test, folder / "test.vw")
    vw = "vowpalwabbit", "--quiet", "--loss_function", "logistic"

    def theirs():
        took_s, _ = timed(*vw, "-d", folder / "train.vw", "-f", folder / "vw", "-b", 24)
        timed(*vw, "-t", "-d", folder / "test.vw", "-i", folder / "vw", "-p", folder / "vw.txt")
        return took_s, auc(labels, np.loadtxt(folder / "vw.txt"))

    (peer_s, peers_quality), (took_s, figures, quality) = fastest(theirs, partial(ours, "lr", folder, labels))
    print(f"Vowpal Wabbit: {peer_s:.1f} s, AUC {peers_quality:.4f}")
    print(f"lr: {took_s:.1f} s ({peer_s / took_s:.2f}x), AUC {quality:.4f}; {figures['rows_per_second']:,.0f} rows/s")


def plain_deepfm(folder, labels, threads):
    files = folder / "train.csv", folder / "test.csv", folder / "plain.npy"
    took_s, out = timed("benchmarks.training.plain_deepfm", *files, threads)
    _, loop_s, testing_s = map(float, out.split())
    return took_s - testing_s, loop_s, auc(labels, np.load(files[2]))


def deepfm(folder, train, _, labels):
    for threads in (1, 2):
        (peer_s, loop_s, peers_quality), (took_s, figures, quality) = fastest(
            partial(plain_deepfm, folder, labels, threads),
            partial(ours, "deepfm", folder, labels, "--threads", threads, "--holdout", 0, *FLOAT32),
        )
        loops = {"PyTorch": len(train) / loop_s, "deepfm": figures["rows_per_second"]}
        for (name, loop), each_s, own in zip(loops.items(), (peer_s, took_s), (peers_quality, quality), strict=True):
            print(f"threads={threads} {name}: {len(train) / each_s:,.0f} rows/s ({loop:,.0f} in its loop), {own:.4f}")
        print(f"  {peer_s / took_s:.2f}x; waiting for data {figures['waiting_share']:.1%}")
        if threads == 1:
            widths = [len(logs.SIZES) * Settings().dim, *Settings().hidden, 1]
            show_share(6 * sum(map(math.prod, pairwise(widths))), loops)  # three products, of two operations a weight


def workers(folder, _, __, labels, models=3):
    """Rates are those of the loop, without Ray's start. All processes share this machine's cores."""
    heavy = "deepfm", "--set", "hidden=1024,1024,512", "--set", "batch=4096", *FLOAT32
    stale = "--mode", "stale"
    for (model, *flags), data, modes in (
        (heavy, "test.csv", [()]),
        (("deepfm", *FLOAT32), "train.csv", [()]),
        (("lr",), "train.csv", [(), ("--shards", 2), stale]),
    )[:models]:
        alone = None
        for more in ((), *(("--workers", 2, *mode) for mode in modes)):
            _, figures, quality = ours(model, folder, labels, *flags, *more, "--threads", 1, data=data)
            alone = alone or figures["rows_per_second"]
            shares = ", ".join(f"{name[:-6]} {share:.0%}" for name, share in figures.items() if name.endswith("share"))
            print(
                f"{model} {' '.join(map(str, [*flags, *more]))}: {figures['rows_per_second']:,.0f} rows/s "
                f"({figures['rows_per_second'] / alone:.2f}x), loss {figures['log_loss']:.6f}, "
                f"AUC {quality:.4f}; {shares}"
            )


def sharing(folder, _, __, labels):
    """Two workers that read the table in place, and over sockets. Their private Ray is on loopback either way."""
    flags = "--workers", 2, "--threads", 1, "--holdout", 0, *FLOAT32
    for _ in range(ROUNDS):
        rates = [
            ours("deepfm", folder, labels, *flags, *more)[1]["rows_per_second"] for more in ((), ["--trust-network"])
        ]
        print("Shared memory {:,.0f} rows/s, sockets {:,.0f}".format(*rates), flush=True)


def main():
    parts = {"lr": (lr, 5_000_000), "deepfm": (deepfm, 2_000_000), "workers": (workers, 600_000)}
    parts |= {"heavy": (partial(workers, models=1), 1), "sharing": (sharing, 2_000_000)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rows", type=int)
    options = parser.parse_args()
    part, rows = parts[options.part]
    table = logs.clicks((options.rows or rows) + TEST_ROWS)
    train, test = table.slice(TEST_ROWS), table.slice(0, TEST_ROWS)
    with TemporaryDirectory() as scratch:
        logs.write_csv(train, Path(scratch, "train.csv")), logs.write_csv(test, Path(scratch, "test.csv"))
        part(Path(scratch), train, test, test["click"].to_numpy().astype(float))


if __name__ == "__main__":
    main()
