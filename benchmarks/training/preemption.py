"""Real training on local Ray nodes, under random kills and notices, beside an undisturbed run of the same job."""

import argparse
import os
import random
import signal
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.training import logs
from testbed.learned import learned_counts
from testbed.ray_cluster import local_cluster
from tidewise.contracts.assignment import FOLDER_VARIABLE, Assignment, Heartbeat, Seat
from tidewise.contracts.spec import Feature, Spec
from tidewise.contracts.target import Label
from tidewise.train.job import Job
from tidewise.train.runners.fitting import fit

UPSETS = {
    "worker killed": 5,
    "worker gets SIGTERM": 4,
    "shard killed": 3,
    "shard gets SIGTERM": 3,
    "both workers killed": 1,
    "node killed": 1,
    "node under notice": 3,
}


class Storm:
    """Upsets one job after another, each time once it has recovered from the last upset."""

    def __init__(self, nodes, folder, upsets, seed):
        self._nodes, self._folder, self._random = nodes, folder, random.Random(seed)
        self._volatile, self._serial = [nodes.add(), nodes.add()], 0
        self.left = [kind for kind, weight in UPSETS.items() for _ in range(weight * upsets // 20 + 1)]
        self._random.shuffle(self.left)
        del self.left[upsets:]
        self.restored_s, self.left_s = defaultdict(list), []
        self.assign()

    def assign(self, **more):
        self._serial += 1
        seats = [Seat(node=node, threads=1) for node in self._volatile[:2]]
        Assignment(serial=self._serial, workers=seats, stable=("n0",), **more).write(self._folder)

    def upset(self, running):
        with suppress(StopIteration):
            standing = self._settled(running, 0, ())
            while self.left:
                kind = self.left[-1]
                if kind.startswith("node") and len(self._volatile) < 3:
                    self._volatile.append(self._nodes.add())
                time.sleep(self._random.uniform(0.1, 0.6))
                standing = self._settled(running, 0, ())
                if standing.whole_done > 0.93:
                    return
                tasks = standing.shards if kind.startswith("shard") else standing.workers
                if kind.startswith("node") and not (tasks := [task for task in tasks if task.node in self._volatile]):
                    continue  # after notices, all workers may be on the stable node for a while
                victims = tasks if kind.startswith("both") else [self._random.choice(tasks)]
                start_s, node = time.monotonic(), victims[0].node
                if kind == "node killed":
                    self._nodes.kill(node)
                if kind.startswith("node"):
                    self._volatile.remove(node)
                    self.assign(**{"leaving": (node,)} if "notice" in kind else {})
                for task in victims if not kind.startswith("node") else ():
                    os.kill(task.pid, signal.SIGKILL if "killed" in kind else signal.SIGTERM)
                self.left.pop()
                if "killed" not in kind:
                    while any(psutil.pid_exists(task.pid) for task in victims):
                        time.sleep(0.05)
                    self.left_s.append(time.monotonic() - start_s)
                self._settled(running, sum(standing.recoveries.values()) + 1, [task.pid for task in victims])
                self.restored_s[kind].append(time.monotonic() - start_s)
                print(f"  {kind}: at full strength after {self.restored_s[kind][-1]:.1f} s", flush=True)
                if kind == "node under notice":
                    self._nodes.kill(node)

    def _settled(self, running, recoveries, gone):
        """Once every seat is taken and learning."""
        while not running.done():
            standing = Heartbeat.read(self._folder)
            if standing and standing.state == "training" and standing.serial == self._serial:
                pids = {task.pid for task in (*standing.workers, *standing.shards)} - set(gone)
                if len(pids) == 4 and sum(standing.recoveries.values()) >= recoveries and standing.rows:
                    return standing
            time.sleep(0.05)
        raise StopIteration


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upsets", type=int, default=50)
    parser.add_argument("--rows", type=int, default=600_000)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--model", default="deepfm")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, local_cluster() as (address, nodes):
        folder, table = Path(scratch), logs.clicks(options.rows).select(range(18))
        data = logs.write_csv(table.append_column("row", pa.array(np.arange(len(table)))), folder / "clicks.csv")
        features = [Feature(name=name, kind="id") for name in (*table.column_names[1:], "row")]
        spec = Spec(label=Label(column="click", negative="0", positive="1"), features=features)
        (folder / "spec.json").write_text(spec.text())
        settings = {"optimizer": "adam", "lr": 0.003, "dim": 8, "batch": 512, "bf16": False}
        job = Job(
            options.model, data, folder / "calm", spec=folder / "spec.json", epochs=options.epochs, settings=settings
        )
        calm, expected = fit(job), learned_counts(job.out)
        print(f"undisturbed, in one process: AUC {calm.quality.figures['auc']:.5f}", flush=True)
        os.environ[FOLDER_VARIABLE] = scratch
        storm, recoveries = Storm(nodes, folder, options.upsets, options.seed), []
        job = replace(job, out=folder / "upset", address=address, shards=2, every_s=10)
        while storm.left:
            with ThreadPoolExecutor(1) as pool:
                storm.upset(running := pool.submit(fit, job))
            outcome, counts, standing = running.result(), learned_counts(job.out), Heartbeat.read(folder)
            wrong = sum(counts.get(key) != steps for key, steps in expected.items()) + len(counts.keys() - expected)
            recoveries += standing.recent
            print(
                f"finished after {standing.recoveries}: AUC {outcome.quality.figures['auc']:.5f}; "
                f"{wrong} of {len(expected):,} IDs were learned more or less often",
                flush=True,
            )
    for tier in ("migration", "task", "job"):
        if own := [each for each in recoveries if each.tier == tier]:
            pauses = [each.pause_s for each in own]
            print(
                f"{tier:10}{len(own):3} times, pause median {np.median(pauses):.2f} s, longest {max(pauses):.2f} s; "
                f"{sum(each.lost_steps for each in own)} steps learned again"
            )
    for kind, took_s in sorted(storm.restored_s.items()):
        print(
            f"{kind:20}{len(took_s):3} times, at full strength in {np.median(took_s):.1f} s, at most {max(took_s):.1f}"
        )
    print(f"a process under notice had ended after at most {max(storm.left_s, default=0):.1f} s")


if __name__ == "__main__":
    main()
