"""`tidewise capacity`'s forecast for one core, from one run's decision log, beside live runs of other traffic."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.trial import load, service

LOGGED = [(60, 2), (190, 60), (60, 1)]
TRAFFIC = {
    "near the top tier's limit": [(115, 10)],
    "a fourfold surge": [(60, 3), (240, 8), (60, 3)],
    "a tenfold surge": [(60, 3), (600, 8), (60, 3)],
    "a twentyfold surge": [(60, 3), (1200, 6), (60, 3)],
}


def forecast(log, times_s):
    """The trace is the live run's, whose requests have values that the log has not seen."""
    trace = log.with_name("trace.csv")
    trace.write_text("time\n" + "".join(f"{time_s:.4f}\n" for time_s in times_s))
    command = [sys.executable, "-m", "tidewise", "capacity", log, "--trace", trace, "--json"]
    return json.loads(subprocess.check_output(command))["curve"][0]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "decisions.jsonl")
        with service(log=str(log)) as url:
            load(url, LOGGED, seed=100)
        for seed, (name, steps) in enumerate(TRAFFIC.items()):
            with service() as url:
                trial = load(url, steps, 2 * seed)
            one, earned = forecast(log, trial.run.planned_s), trial.earned.sum()
            share = earned / trial.values.sum()
            print(
                f"{name:26} forecast {one['value']:7,.0f}, live {earned:7,.0f} ({one['value'] / earned - 1:+.1%});"
                f" share of the best {one['share']:.3f} and {share:.3f} ({one['share'] / share - 1:+.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
