"""A service at one-third load and a greedy job on the same core: alone, unisolated, under nice, and under harvest.

As root it also runs each case as an ordinary user, with the service in the job's session and in its own.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from threading import Event, Thread

import numpy as np
import psutil

from testbed.trial import CORES, load
from tidewise.lab.servers import free_port, running

TOP_MS, RATE = 8.0, 38  # a third of the core, with HTTP
GREEDY = ["sh", "-c", "while :; do :; done"]
# The one right left to it is to read, since this Python may lie in root's home.
AS_NOBODY = (
    "setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
)


@contextmanager
def service(own_session):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "testbed.workload:asgi", "--port", str(port)]
    command = ["setsid"] * own_session + command + ["--lifespan", "off", "--log-level", "warning"]
    before = set(psutil.Process().children())
    with running(command, port, {"WORKLOAD": json.dumps({"top_ms": TOP_MS, "fixed": 800})}) as url:
        yield url, (set(psutil.Process().children()) - before).pop()


def cpu_s(processes):
    return sum(int(open(f"/proc/{each.pid}/schedstat").read().split()[0]) for each in processes) / 1e9  # noqa: PTH123


def trial(way, user, own_session, seconds):
    os.sched_setaffinity(0, CORES[:1])
    with ExitStack() as stack:
        url, served = stack.enter_context(service(own_session))
        harvest = [*user.split(), sys.executable, "-m", "tidewise", "harvest", "--protect", str(served.pid), "--"]
        prefix = {"alone": None, "no isolation": [], "nice": ["nice", "-n", "19"], "harvest": harvest}[way]
        job, said = [], ""
        if prefix is not None:
            started = stack.enter_context(subprocess.Popen(prefix + GREEDY, stderr=subprocess.PIPE, text=True))
            stack.callback(started.terminate)
            said = started.stderr.readline().strip() if way == "harvest" else ""
            time.sleep(1)
            job = [[psutil.Process(started.pid), *psutil.Process(started.pid).children(recursive=True)][-1]]
        os.sched_setaffinity(0, CORES[-1:])
        samples, done = [], Event()

        def sample():
            while not done.wait(0.02):
                samples.append((time.perf_counter(), cpu_s(job), cpu_s([served])))

        start_s, job_s, served_s = time.perf_counter(), cpu_s(job), cpu_s([served])
        calm = load(url, [(RATE, seconds)])
        idle_s = time.perf_counter() - start_s - (cpu_s([served]) - served_s)
        share = (cpu_s(job) - job_s) / idle_s
        sampler = Thread(target=sample)
        sampler.start()
        load(url, [(4 * RATE, 1.5)])
        done.set()
        sampler.join()
    os.sched_setaffinity(0, CORES)
    return np.quantile(calm.run.latency_ms, 0.99), share, gave_way_ms(np.array(samples)), said


def gave_way_ms(samples):
    """From the service's first work in the surge, until the job stays under 5% of the core for 200 ms."""
    times_s, job_s, served_s = samples.T
    onset = max(0, np.argmax(served_s > served_s[0] + 0.002) - 1)
    later = np.interp(times_s + 0.2, times_s, job_s) - job_s
    quiet = np.flatnonzero((later < 0.01) & (times_s >= times_s[onset]) & (times_s < times_s[onset] + 1.2))
    return 1000 * (times_s[quiet[0]] - times_s[onset]) if len(quiet) else np.inf


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds = parser.parse_args().seconds
    alone_ms = trial("alone", "", False, seconds)[0]
    print(f"alone: p99 {alone_ms:.1f} ms")
    users = {"root": "", "ordinary user": AS_NOBODY} if os.geteuid() == 0 else {"ordinary user": ""}
    for own_session in (False, True):
        print("The service is in " + ("a session of its own" if own_session else "the job's session"))
        cases = [("no isolation", "", ""), ("nice", "", ""), *(("harvest", name, user) for name, user in users.items())]
        for way, name, user in cases:
            p99_ms, share, way_ms, said = trial(way, user, own_session, seconds)
            print(
                f"  {way + ' ' + name:22} p99 {p99_ms / alone_ms:.2f}x, {share:.0%} of the idle time,"
                f" gave way in {way_ms:.0f} ms  {said}",
                flush=True,
            )


if __name__ == "__main__":
    main()
