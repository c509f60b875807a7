"""The whole demo for half an hour, with `kill -9` at random: is memory flat, and is anything lost?

Two replicas serve waves of traffic under a controller, while training jobs under `harvest` keep bringing new models
and a writer keeps changing the policy. One replica is never killed, and the controller only in the first third, so
that a leak would have time to show. A job that follows a killed one is spared, or none would bring its model.
"""

import argparse
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Event

import httpx
import numpy as np
import psutil

from testbed.rig import overwrite
from tidewise.contracts.bundle import Manifest
from tidewise.demo import journey, live, training
from tidewise.lab.replay import replay
from tidewise.lab.schedule import from_steps
from tidewise.lab.servers import Server, fetch, free_port

TOKEN = "the-soaks-own-token"
KILL_EVERY_S = 30  # on average
REST_S = 130  # between training jobs, so that the log's ten later weeks last the half hour


class Supervised:
    def __init__(self, stack, command, variables, port=None):
        self.url, self.process = f"http://127.0.0.1:{port}", None
        self._command, self._variables = command, variables
        stack.callback(self.stop)

    def start(self):
        quietly = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self._command(), env=self._variables, **quietly)

    def stop(self):
        if self.process:
            self.process.terminate()
            self.process.wait()

    def wait_until_up(self):
        for _ in range(1200):
            with suppress(OSError):
                return json.loads(fetch(f"{self.url}/healthz"))
            time.sleep(0.1)
        raise TimeoutError(self.url)

    def megabytes(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20


class Soak:
    def __init__(self, stack, bundle, folder, minutes):
        self.served, self.end_s, self.length_s = folder / "served", time.monotonic() + 60 * minutes, 60 * minutes
        shutil.copytree(bundle, self.served)
        shutil.copytree(bundle.with_name("log"), folder / "log")
        self.done, self.counts, self.written, self.memory = Event(), Counter(), {}, []
        port = free_port()
        variables = {**os.environ, "TIDEWISE_TOKEN": TOKEN, "TIDEWISE_CONTROLLER": f"http://127.0.0.1:{port}"}
        variables["TMPDIR"] = str(folder)

        def server(port, *words):
            return Supervised(
                stack, lambda: [*training.TIDEWISE, *map(str, words), "--port", str(port)], variables, port
            )

        self.controller = server(port, "controller", "--data", folder / "controller")
        self.witness, self.victim = (server(free_port(), "serve", self.served) for _ in range(2))
        for each in (self.controller, self.witness, self.victim):
            each.start()
            each.wait_until_up()
        self.week, self.spared, protected = 44, False, Server(self.witness.url, self.witness.process.pid)
        self.job = Supervised(
            stack,
            lambda: live.harvesting(
                protected, training.command(journey.export(journey.data_folder(), folder, self.week), self.served)
            ),
            variables,
        )
        headers = {"authorization": f"Bearer {TOKEN}"}
        self.api = httpx.Client(base_url=f"{self.controller.url}/api/v1/", headers=headers, trust_env=False)

    def train(self):
        while not self.done.is_set():
            self.job.start()
            while self.job.process.poll() is None and not self.done.wait(0.5):
                pass
            ending = {None: "cut short at the end", 0: "finished", -9: "killed", 137: "killed"}
            self.counts[f"training jobs {ending.get(self.job.process.poll(), 'FAILED')}"] += 1
            self.spared = self.job.process.poll() != 0
            self.week += not self.spared
            self.done.wait(3 if self.spared else REST_S)

    def kill(self):
        chance = random.Random(0)
        while not self.done.wait(chance.expovariate(1 / KILL_EVERY_S)):
            early = self.end_s - time.monotonic() > self.length_s * 2 / 3
            name = chance.choice(["victim"] * 4 + ["job", "harvest"] * (not self.spared) + ["controller"] * 6 * early)
            process = getattr(self, "job" if name == "harvest" else name).process
            with suppress(psutil.Error, IndexError):
                whole = psutil.Process(process.pid)
                (whole.children()[0].children()[0] if name == "job" else whole).kill()
                self.counts[f"kills of the {name}"] += 1
            if name in ("victim", "controller"):
                process.wait()
                getattr(self, name).start()
                getattr(self, name).wait_until_up()

    def write(self):
        for turn in itertools.count():
            if self.done.wait(2):
                return
            with suppress(httpx.TransportError):
                response = overwrite(self.api, "policies/ranker", {"target_ms": 100 + turn % 7})
                if response.status_code != httpx.codes.SERVICE_UNAVAILABLE:  # as it is while it starts
                    self.written[response.raise_for_status().json()["version"]] = 100 + turn % 7

    def wave(self, seed, households, rate):
        """Every fourth request goes to the victim. Only the witness's are counted."""
        planned_s = from_steps([(rate, 25), (10 * rate, 10), (rate, 25)], seed)
        urls, weeks = [self.victim.url, *[self.witness.url] * 3], []

        def on_reply(index, body):
            weeks.extend([json.loads(body)["week"]] * (index % 4 > 0))

        run = replay(lambda n: f"{urls[n % 4]}/rank?user={households[n % len(households)]}", planned_s, 10, on_reply)
        ours = np.arange(len(planned_s)) % 4 > 0
        kinds = {"sent": ours, "on time": run.on_time(100), "shed": run.shed, "failed": ~run.served & ~run.shed}
        self.counts.update({f"requests {name}": int((kind & ours).sum()) for name, kind in kinds.items()})
        self.counts["swaps seen"] += len(set(weeks)) - 1
        self.counts["bundles refused"] += bool(self.witness.wait_until_up()["refused"])
        with suppress(psutil.Error):
            self.memory.append((self.witness.megabytes(), self.controller.megabytes()))
            replica, controller = self.memory[-1]
            print(f"minute {seed + 1}: week {weeks[-1]}, replica {replica:.0f} MB, controller {controller:.0f} MB")

    def lost(self):
        kept, page = {}, {"limit": 1000}
        while versions := self.api.get("policies/ranker/versions", params=page).json():
            kept |= {each["version"]: each["policy"]["target_ms"] for each in versions}
            if (oldest := versions[-1]["version"]) == 1:
                break
            page["before"] = oldest
        return sum(kept.get(version) != target_ms for version, target_ms in self.written.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, nargs="?", default=Path("tidewise-demo/bundle"))
    parser.add_argument("--minutes", type=int, default=30)
    parser.add_argument("--rate", type=float, default=30, help="requests a second in the calm")
    options = parser.parse_args()
    if options.minutes < 3:
        parser.error("a trend in memory takes 3 minutes or more")
    households = [basket.household for basket in journey.later_baskets(journey.data_folder())]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack, ThreadPoolExecutor() as pool:
        soak = Soak(stack, options.bundle.resolve(), Path(folder), options.minutes)
        chores = [pool.submit(chore) for chore in (soak.train, soak.kill, soak.write)]
        try:
            for minute in range(options.minutes):
                soak.wave(minute, households, options.rate)
                if any(chore.done() for chore in chores):  # it has failed
                    break
        finally:
            soak.done.set()
        for chore in chores:
            chore.result()
        print(*(f"{count:9,} {name}" for name, count in sorted(soak.counts.items())), sep="\n")
        print(f"{soak.lost()} of {len(soak.written):,} acknowledged versions lost")
        print(f"The served bundle is whole, and of week {Manifest.load(soak.served).last_week}")
    later = np.array(soak.memory[len(soak.memory) // 2 :])
    for name, slope in zip(("replica", "controller"), np.polyfit(range(len(later)), later, 1)[0], strict=True):
        print(f"Over the second half, the {name} grew {slope:+.2f} MB a minute")
    if not soak.counts["swaps seen"]:
        sys.exit("No new model was swapped in. Harvested jobs need idle cores")


if __name__ == "__main__":
    main()
