"""Federated training on the credit data, beside pooled training and each party alone. DATA has `tables/`."""

import argparse
import os
import secrets
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from tidewise.cli import app
from tidewise.lab.servers import free_port

LEARNED_ROWS = 24_000


def here(*arguments):
    app([*map(str, arguments)], standalone_mode=False)


class Trial:
    """One seed's models, in a folder. Each method returns a test AUC."""

    def __init__(self, folder, model, seed, test):
        self.folder, self.model, self.test, self.flags = folder, model, test, ("--set", f"seed={seed}")

    def alone(self, frame):
        data, out = self._saved("alone", frame), self.folder / f"alone-{secrets.token_hex(4)}"
        here("train", self.model, data, "--out", out, "--threads", 1, "--json", *self.flags)
        return self._auc(out, self.test)

    def horizontal(self, parts):
        guests = {f"party{number}": part for number, part in enumerate(parts)}
        self._together("horizontal", ("--parties", len(parts), "--out", self.folder / "report"), guests)
        return self._auc(self.folder / "party0", self.test)

    def vertical(self, own, theirs, epsilon):
        """The noise is the system's, and so differs in each run."""
        ours, half, partner = self.folder / f"ours{epsilon}", f"theirs{epsilon}", self.folder / "partner.csv"
        self._together("vertical", (self._saved(ours.name, own), "--out", ours, "--epsilon", epsilon), {half: theirs})
        here("predict", self.folder / half, self._saved("profiles", self.test[theirs.columns]), "--out", partner)
        return self._auc(ours, self.test[own.columns], "--partner", partner)

    def _together(self, kind, hosting, guests):
        """Each party is a process."""
        address = f"127.0.0.1:{free_port()}"
        commands = [(kind, self.model, *hosting, *self.flags, "--listen", address)]
        for name, frame in guests.items():
            commands.append(("join", kind, self._saved(name, frame), "--out", self.folder / name, "--address", address))
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        options["env"] = os.environ | {"TIDEWISE_FEDERATION_SECRET": secrets.token_hex(16)}
        federate = sys.executable, "-m", "tidewise", "federate"
        for process in [subprocess.Popen([*federate, *map(str, each)], **options) for each in commands]:
            error = process.communicate()[1]
            assert process.returncode == 0, error

    def _saved(self, name, frame):
        frame.to_csv(self.folder / f"{name}.csv", index=False)
        return self.folder / f"{name}.csv"

    def _auc(self, model, frame, *flags):
        here("predict", model, self._saved("test", frame), "--out", self.folder / "scores.csv", *flags)
        return roc_auc_score(self.test.y, pd.read_csv(self.folder / "scores.csv").score)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="deepfm")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epsilons", type=float, nargs="+", default=[1.0, 0.5])
    options = parser.parse_args()
    own, theirs = (pd.read_csv(options.data / f"tables/default_credit_hetero_{n}.csv.gz") for n in ("guest", "host"))
    theirs = theirs.rename(columns=lambda name: name.replace("x", "h"))
    rows, results = own.merge(theirs, on="id").sample(frac=1, random_state=0), []
    for seed in range(options.seeds):  # the test rows stay the same, so that settings can be tuned on the others
        learned = rows[:LEARNED_ROWS].sample(frac=1, random_state=seed)
        parts = [learned[number::3] for number in range(3)]
        with TemporaryDirectory() as folder:
            trial = Trial(Path(folder), options.model, seed, rows[LEARNED_ROWS:])
            aucs = {"pooled": trial.alone(learned), "a third alone": trial.alone(parts[0])}
            aucs |= {"horizontal": trial.horizontal(parts), "advertiser alone": trial.alone(learned[own.columns])}
            for epsilon in options.epsilons:
                aucs[f"vertical at {epsilon:g}"] = trial.vertical(learned[own.columns], theirs, epsilon)
        results.append(aucs)
        print(f"seed {seed}:", ", ".join(f"{name} {auc:.4f}" for name, auc in aucs.items()), flush=True)
    table = pd.DataFrame(results)
    for name, aucs in table.items():
        line = f"{name}: test AUC {aucs.mean():.4f}, from {aucs.min():.4f} to {aucs.max():.4f}"
        if name.startswith("vertical"):
            kept = (aucs - table["advertiser alone"]) / (table["pooled"] - table["advertiser alone"])
            line += f"; {np.mean(kept):.0%} of the lift, from {kept.min():.0%} to {kept.max():.0%}"
        print(line)


if __name__ == "__main__":
    main()
