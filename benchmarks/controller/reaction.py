"""How soon a real agent feels a change of load, by reports and through a real Prometheus, and a change of policy."""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
from prometheus_client import start_http_server

from benchmarks.controller.process import controller
from testbed.rig import overwrite
from testbed.workload import GAINS, TIERS, native_work
from tidewise import Agent
from tidewise.lab.servers import free_port, running

TRIALS, TOP_MS = 10, 8.0
CALM, SURGE, MAX_CPU = 20, 100, 0.5  # requests a second, which at the top tier take 0.16 and 0.8 cores


def after(pause_s):
    return lambda seconds: seconds > pause_s


def measure(name, folder, *flags):
    with controller(folder / name, *flags) as (_, url, api):
        agent = Agent(name, 100, controller=url)
        depth, module = agent.knob("depth", TIERS, GAINS), agent._module

        def serve(rate, done):
            """Returns the seconds that it took."""
            began_s = due_s = time.monotonic()
            while not done(time.monotonic() - began_s):
                with agent.job(), depth.choose(value=random.lognormvariate(0, 1.2)) as tier:
                    native_work(TOP_MS * tier / TIERS[-1])
                due_s += 1 / rate
                time.sleep(max(0.0, due_s - time.monotonic()))
            return time.monotonic() - began_s

        overwrite(api, f"policies/{name}", {"max_cpu": MAX_CPU})
        serve(CALM, lambda seconds: seconds > 3 and module.regulator.ceiling == 1 and agent._reporter._suggested_ms)
        times_s = {"a surge sets a ceiling": [], "its end lifts it": [], "a policy is in force": []}
        for target_ms in range(101, 101 + TRIALS):
            surge, calm, policy = times_s.values()
            serve(CALM, after(random.uniform(0.5, 1.5)))
            surge.append(serve(SURGE, lambda _: module.regulator.ceiling < 1))
            calm.append(serve(CALM, lambda _: module.regulator.ceiling == 1))
            serve(CALM, after(random.uniform(0, 0.5)))
            overwrite(api, f"policies/{name}", {"max_cpu": MAX_CPU, "target_ms": target_ms})
            policy.append(serve(CALM, lambda _, target_ms=target_ms: module.target_ms == target_ms))
        for what, each in times_s.items():
            print(f"{name:10} {what:24} median {np.median(each):.2f} s, worst {max(each):.2f} s", flush=True)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        measure("reports", folder)
        job = {
            "job_name": "a",
            "static_configs": [{"targets": [f"127.0.0.1:{start_http_server(0, '127.0.0.1')[0].server_port}"]}],
        }
        (folder / "prometheus.yml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
        )
        flags = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/tsdb"
        with running(["prometheus", *flags, f"--web.listen-address=127.0.0.1:{port}"], port, health="/-/ready") as url:
            measure("prometheus", folder, "--prometheus", url)


if __name__ == "__main__":
    main()
