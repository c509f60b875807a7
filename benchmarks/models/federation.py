"""Federated training on the credit data, beside pooled training and each party alone. DATA has `tables/`."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from tidewise.cli import app
from tidewise.lab.servers import free_port


def here(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


def together(*commands):
    """Each party is a process."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    running = [subprocess.Popen([sys.executable, "-m", "tidewise", *map(str, each)], **quiet) for each in commands]
    for process in running:
        error = process.communicate()[1]
        assert process.returncode == 0, error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="deepfm")
    options = parser.parse_args()
    guest, host = (pd.read_csv(options.data / f"tables/default_credit_hetero_{n}.csv.gz") for n in ("guest", "host"))
    host = host.rename(columns=lambda name: name.replace("x", "h"))
    rows = guest.merge(host, on="id").sample(frac=1, random_state=0)
    learned, test, model = rows[:24_000], rows[24_000:], options.model
    with TemporaryDirectory() as name:
        scratch, address = Path(name), f"127.0.0.1:{free_port()}"

        def saved(name, frame):
            frame.to_csv(scratch / f"{name}.csv", index=False)
            return scratch / f"{name}.csv"

        def auc(name, frame=test, *flags):
            here("predict", scratch / name, saved("test", frame), "--out", scratch / "scores.csv", *flags)
            return roc_auc_score(test.y, pd.read_csv(scratch / "scores.csv").score)

        def alone(frame):
            here("train", model, saved("alone", frame), "--out", scratch / "alone", "--threads", 1, "--json")
            return auc("alone")

        def joining(kind, name, frame):
            return "federate", "join", kind, saved(name, frame), "--out", scratch / name, "--address", address

        parts = [learned[places] for places in np.arange(len(learned)) % 3 == np.arange(3)[:, None]]
        lines = [f"pooled: test AUC {alone(learned):.4f}"]
        together(
            ("federate", "horizontal", model, "--parties", 3, "--out", scratch / "h", "--listen", address),
            *(joining("horizontal", f"party{number}", part) for number, part in enumerate(parts)),
        )
        lines.append(
            f"horizontal, three parties: {auc('h'):.4f}; alone: " + ", ".join(f"{alone(p):.4f}" for p in parts)
        )
        together(
            (
                "federate",
                "vertical",
                model,
                saved("a", learned[guest.columns]),
                "--out",
                scratch / "v",
                "--listen",
                address,
            ),
            joining("vertical", "p", host.sample(frac=1, random_state=1)),
        )
        here("predict", scratch / "p", saved("theirs", test[host.columns]), "--out", scratch / "partner.csv")
        split = auc("v", test[guest.columns], "--partner", scratch / "partner.csv")
        own, theirs = alone(learned[guest.columns]), alone(learned[[*host.columns, "y"]])
        lines.append(
            f"vertical: {split:.4f}; the advertiser alone: {own:.4f}; the publisher, given labels: {theirs:.4f}"
        )
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
