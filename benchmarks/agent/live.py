"""A simulator's topology run on real processes, with the same requests as the simulator would draw."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from testbed.trial import CORES
from tidewise.lab.replay import replay
from tidewise.lab.run import Run
from tidewise.lab.servers import free_port, running
from tidewise.lab.simulation.traffic import draw_all
from tidewise.lab.simulation.world import Outcome


@dataclass(frozen=True)
class Served(Outcome):
    sizes: np.ndarray
    tiers: dict  # by "module.knob"; NaN without a reply


def serve(topology, seed=0, fixed=None):
    """One process for each module. A lone module has a core to itself; a chain shares both with the client."""
    ports = {name: free_port() for name in ("outside", *topology.modules)}
    urls = {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
    flags = "--loop asyncio --http httptools --lifespan off --log-level warning --timeout-keep-alive 600"
    lone = len(topology.modules) == 1
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, CORES)
        for name, port in reversed(ports.items()):
            app = "benchmarks.agent.staged:outside" if name == "outside" else "--factory benchmarks.agent.staged:asgi"
            described = topology.model_dump(mode="json", exclude_unset=True)
            config = json.dumps({"module": name, "urls": urls, "fixed": fixed, "topology": described})
            if lone:
                os.sched_setaffinity(0, CORES[-1:] if name == "outside" else CORES[:1])
            command = [sys.executable, "-m", "uvicorn", *f"{app} {flags} --port {port}".split()]
            stack.enter_context(running(command, port, {"STAGED": config}))
        return _load(topology, urls, seed)


def _load(topology, urls, seed):
    drawn = draw_all(topology, Path(), seed)
    entries = {name: urls[scenario.chain().entry] for name, scenario in topology.scenarios.items()}
    requests = sorted(
        (*row, name) for name, each in drawn.items() for row in zip(each.times_s, each.worths, each.sizes, strict=True)
    )
    targets = [f"{entries[name]}/?scenario={name}&t={t:.3f}&value={v:.6f}&size={s:.4f}" for t, v, s, name in requests]
    bodies = {}
    run = replay(targets.__getitem__, np.array([row[0] for row in requests]), 3.0, bodies.__setitem__)
    served = {}
    for name, each in drawn.items():
        places = [place for place, row in enumerate(requests) if row[3] == name]
        replies = [json.loads(bodies.get(place, "{}")) for place in places]
        specs = {
            f"{module}.{knob}": spec
            for module in topology.scenarios[name].modules
            for knob, spec in topology.modules[module].knobs.items()
            if spec.scenarios is None or name in spec.scenarios
        }
        tiers = {key: np.array([reply.get(key, np.nan) for reply in replies]) for key in specs}
        gains = sum(np.nan_to_num(np.interp(tiers[key], spec.tiers, spec.gains)) for key, spec in specs.items())
        own = Run(*(column[places] for column in vars(run).values()))
        served[name] = Served(own, each.worths, gains / len(specs), each.sizes, tiers)
    return served
