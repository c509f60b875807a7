"""The search example, from `profile` to a 5x surge, beside the best fixed settings and switches.

Curves come from half of the judged queries, and the surge is of the other half.
"""

import argparse
import json
import os
import sys
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import numpy as np
from fastapi import FastAPI

from examples.search.engine import Engine, judged_queries, ndcg
from examples.search.find_tiers import GRID, find_tiers
from tidewise.lab.replay import replay
from tidewise.lab.rivals import Workload, contenders, judge
from tidewise.lab.schedule import from_steps
from tidewise.lab.servers import free_port, running
from tidewise.serve.switch import Switch

TARGET_MS, SERVING_MS = 2000, 1.0
CALM_LOAD, PEAK, CALM_S, SURGE_S = 0.5, 5, 8, 50
CONTENDERS = 3


def rival_service():
    engine, app, (usual, cheap, limit) = Engine(os.environ["DOCUMENTS"]), FastAPI(), json.loads(os.environ["RIVAL"])
    switch = Switch(usual, cheap or usual, limit)

    @app.get("/search")
    async def search(q: str):
        return await switch.run(lambda setting: {"found": engine.search(q, *setting)})

    app.add_api_route("/healthz", lambda: "ok")
    return app


def ride(name, app, environment, queries, planned_s):
    """Each request's NDCG@10, or 0 if it was not answered on time."""
    port, scores = free_port(), np.zeros(len(planned_s))

    def on_reply(index, body):
        scores[index] = ndcg(queries[index % len(queries)], json.loads(body)["found"])

    with running(
        [sys.executable, "-m", "uvicorn", *app, "--port", str(port), "--no-access-log"], port, environment
    ) as url:
        run = replay(lambda at: f"{url}/search?q={quote(queries[at % len(queries)]['text'])}", planned_s, 5, on_reply)
    on_time = run.on_time(TARGET_MS)
    print(f"{name:44}{on_time.mean():7.1%} on time, NDCG@10 {np.mean(scores * on_time):.4f}", flush=True)
    return scores * on_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with search/")
    folder = parser.parse_args().data / "search"
    engine, queries = Engine(folder), judged_queries(folder)
    found, held = find_tiers(engine, queries[::2]), queries[1::2]
    print(found, flush=True)
    measured = {tuple(each.setting.values()): each.ms for each in found.measured}
    settings = [each for each in product(*GRID.values()) if each[0] or each[1] == GRID["tokens"][0]]
    values = np.array([[ndcg(query, engine.search(query["text"], *each)) for each in settings] for query in held])
    print(
        "Held out:", ", ".join(f"{each} {mean:.4f}" for each, mean in zip(settings, values.mean(axis=0), strict=True))
    )

    rate = CALM_LOAD * 1000 / max(measured.values())
    planned_s = from_steps([(rate, CALM_S), (PEAK * rate, SURGE_S), (rate, CALM_S)])
    print(f"{len(planned_s)} queries, at {rate:.2f} and then {PEAK * rate:.2f} a second", flush=True)
    costs_ms = SERVING_MS + np.array([measured[each] for each in settings])
    workload = Workload(settings, values[np.arange(len(planned_s)) % len(held)], costs_ms, planned_s, TARGET_MS)
    run = partial(ride, queries=held, planned_s=planned_s)
    with TemporaryDirectory() as scratch:
        found.save(curves := f"{scratch}/curves.json")
        told = {"DOCUMENTS": str(folder), "CURVES": curves, "TARGET_MS": str(TARGET_MS)}
        ours = run("Tidewise", ["examples.search.service:app"], told)
    factory = ["--factory", "benchmarks.agent.search:rival_service"]
    rivals = {
        str(rival): run(str(rival), factory, {**told, "RIVAL": json.dumps(rival)})
        for rival in contenders(workload)[:CONTENDERS]
    }
    print(f"Tidewise earns {judge(ours, rivals)}")


if __name__ == "__main__":
    main()
