"""A controller that is killed in a surge, killed among writes, replaced by a standby, and out of disk."""

import argparse
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Timer
from unittest.mock import patch

import httpx
import numpy as np

from benchmarks.agent.surge import CALM_S, STEPS, SURGE_S, score
from benchmarks.controller.process import controller
from testbed.rig import overwrite
from testbed.trial import load, service


def surge(folder, options):
    """The same seeds with the controller alive and with it killed half way, under a CPU limit that binds."""
    scores = {"alive": [], "killed": []}
    for seed in range(options.seeds):
        for fate, each in scores.items():
            with (
                controller(folder) as (process, url, api),
                patch.dict(os.environ, TIDEWISE_CONTROLLER=url),
                service() as address,
            ):
                overwrite(api, "policies/bench", {"target_ms": 100, "max_cpu": 0.9}).raise_for_status()
                if fate == "killed":
                    Timer(CALM_S + SURGE_S / 2, process.kill).start()
                each.append(score(load(address, [*STEPS[:2], (60, 1)], seed))[:2])
    for fate, each in scores.items():
        on_time, value = np.array(each).T
        print(
            f"Controller {fate:6}: on time {on_time.mean():.2%} "
            f"({on_time.min():.2%} to {on_time.max():.2%}), value {value.mean():.3f}"
        )


def stored(api):
    versions = {}
    while page := api.get(
        "policies/a/versions", params={"limit": 1000, "before": min(versions, default=2**31 - 1)}
    ).json():
        versions |= {each["version"]: each["policy"]["target_ms"] for each in page}
    return versions


def writes(folder, options):
    acknowledged, targets = [], count(1)
    flags = ["--database", options.database] if options.database else []

    def write(api):
        with suppress(httpx.TransportError):
            for target_ms in targets:
                acknowledged.append(
                    (overwrite(api, "policies/a", {"target_ms": target_ms}).json()["version"], target_ms)
                )

    for _ in range(options.kills):
        with controller(folder, *flags) as (process, _, api), ThreadPoolExecutor(4) as pool:
            writers = [pool.submit(write, api) for _ in range(4)]
            time.sleep(random.uniform(0.05, 0.3))
            process.kill()
            for writer in writers:
                writer.result()
    with controller(folder, *flags) as (_, _, api):
        versions = stored(api)
    lost = sum(versions.get(version) != target_ms for version, target_ms in acknowledged)
    print(f"{options.kills} kills: {len(acknowledged):,} versions acknowledged, {lost} lost; {len(versions):,} stored")


def standby(folder, options):
    for fate, blow in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        times_s = []
        for _ in range(options.seeds):
            flags = "--database", options.database
            with controller(folder, *flags) as (leader, _, _), controller(folder, *flags) as (_, _, api):
                time.sleep(random.random())
                assert api.get("pin").status_code == 503
                leader.send_signal(blow)
                began_s = time.monotonic()
                while not overwrite(api, "policies/a", {}).is_success:
                    time.sleep(0.02)
                times_s.append(time.monotonic() - began_s)
        print(f"Leader {fate}: the standby writes after a median {np.median(times_s):.1f} s, worst {max(times_s):.1f}")


def disk(_, options):
    """Fills the small file system that --small names, such as a tmpfs of a few megabytes."""
    with tempfile.TemporaryDirectory(dir=options.small) as folder:
        filler, acknowledged = Path(folder, "filler"), {}
        with controller(folder) as (_, _, api):
            for target_ms in count(1):
                if target_ms == 20:
                    with suppress(OSError):
                        filler.write_bytes(bytes(2**26))
                response = overwrite(api, "policies/a", {"target_ms": target_ms})
                if not response.is_success:
                    break
                acknowledged[response.json()["version"]] = target_ms
            print(f"Refused with {response.status_code}: {response.json()['detail']}")
            print(f"While full, {len(stored(api))} of {len(acknowledged)} versions can be read")
            filler.unlink()
            acknowledged[overwrite(api, "policies/a", {"target_ms": 1}).json()["version"]] = 1
        with controller(folder) as (_, _, api):
            print(f"With room it writes again. After kill -9 nothing is missing: {stored(api) == acknowledged}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["surge", "writes", "standby", "disk"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--database", help="an empty PostgreSQL database, for `standby` or `writes`")
    parser.add_argument("--small", help="a folder on a file system of under 64 MB, for `disk`")
    options = parser.parse_args()
    if (needed := {"disk": "small", "standby": "database"}.get(options.part)) and not getattr(options, needed):
        parser.error(f"{options.part} needs --{needed}")
    with tempfile.TemporaryDirectory() as folder:
        globals()[options.part](folder, options)


if __name__ == "__main__":
    main()
