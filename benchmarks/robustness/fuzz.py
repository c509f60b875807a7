"""Coverage-guided fuzzing of our parsers. Each must give a result or an InputError, within 10 s and 2 GB."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

STORED = Path(__file__).parents[2] / "tests/stored"
SEEDS = {
    "headers": [b"5S\x00100\x00t=1700000000.5\x00tidewise.left_ms=5,tidewise.value=2,a=b;c\x001.5;2:3,4:5"],
    "cells": [b"1.234,5", b"2026-01-31T14:05:00Z", b"31/01/26 2:05 PM", b"1700000000000"],
    "log": [
        b'click,id,tags,n,at\n1,a,"x,y",1.5,2026-01-31 14:05\n0,"b ""q""",,"1,000.5",1700000000\n',
        b"Title\n\nclick;id;tags;n;at\r\n1;a;x;1,5;31.01.2026\r\n",
        b'{"click": 1, "id": "a", "tags": ["x", 2], "n": 1.5, "at": "2026-01-31"}\n',
    ],
    "libsvm": [b"1 qid:3 1:0.5 7:1 # why\n0 0:2\n"],
    "plan": [b"request,tier,value,cost\na,1,1,1\na,2,2.5,3\n", b"Title\nrequest;tier;value;cost\na;x;1,5;1.000,5\n"],
    "trace": [b"time,count\n2026-01-31 14:05,3\n2026-01-31 14:06,4\n", b"t\n0.5\n1\n"],
    "decisions": [b"".join((STORED / "decisions/decisions.jsonl").read_bytes().splitlines(True)[:2])],
    "policy": [(STORED / "policy/policies.toml").read_bytes()],
    "topology": [(STORED / "topology/chain.toml").read_bytes()],
    "curves": [(STORED / "curves/curves.json").read_bytes()],
}
PACKAGE = Path(__file__).parents[2] / "src/tidewise"
COMPILED = [  # Numba cannot compile instrumented code
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
    for file in PACKAGE.rglob("*.py")
    if "tidewise._compiled" in file.read_text()
]


def headers(file):
    from tidewise.contracts import headers as wire

    *values, offer = file.read_bytes().decode("latin-1").split("\0")
    told = wire.read(dict(zip(wire.READ, values, strict=False)))
    again = wire.read(wire.write(min(told.limit_ms, 1e9), told.value, told.scenario or "", told.baggage))
    assert not again.malformed and again.scenario == told.scenario
    wire.read_offer(offer)


def cells(file):
    from tidewise.data.cells import numbers, times

    text = file.read_bytes().decode(errors="replace")
    times.plain_seconds(text), times.time_formats([text])
    with suppress(ValueError):
        numbers.number(text, numbers.decimal_mark([text]))


def log(file, label="click", features=(("id", "id"), ("tags", "ids"), ("n", "number"), ("at", "time"))):
    import numpy as np

    from tidewise.contracts.spec import Feature, Spec
    from tidewise.contracts.target import Label
    from tidewise.data.stream.log import Log
    from tidewise.data.stream.parsing import Parser
    from tidewise.features.transform import Transform

    made = [Feature(name=name, kind=kind, **{"part": "hour"} if kind == "time" else {}) for name, kind in features]
    spec = Spec(label=Label(column=label, negative="0", positive="1"), features=made)
    parser, transform = Parser(spec), Transform(spec)
    for block in Log(file, parser.columns).blocks():
        transform(parser(block, np.arange(len(block))))


def libsvm(file):
    log(file, "label", [("features", "sparse")])


def plan(file):
    from tidewise.data.inputs.plan_log import read_plan_log
    from tidewise.lab.planning import Planning

    Planning(read_plan_log(file), 100, percent=True).comparison()


def trace(file):
    from tidewise.data.inputs.demand import traffic_of
    from tidewise.data.inputs.trace import read_trace

    traffic_of(read_trace(file), 1.0)


def decisions(file):
    from tidewise.allocate.capacity import Capacity
    from tidewise.data.inputs.demand import read_demand, traffic_of

    if (demand := read_demand(file)).trace:
        Capacity(demand.sample, traffic_of(demand.trace, 1.0), 0.3).fewest(0.99)


def policy(file):
    from tidewise.controller.policies.file import read_policies

    read_policies(file)


def topology(file):
    from tidewise.lab.simulation.topology import read_topology

    read_topology(file)


def curves(file):
    from tidewise import Agent

    with Agent("fuzzed", 100).knob("depth", [10, 100], curves=file).choose(group="new"):
        pass


def fuzz(name, seconds, folder):
    import atheris

    from tidewise._errors import InputError

    target, file, corpus = globals()[name], folder / "input", folder / "corpus"
    corpus.mkdir()
    with atheris.instrument_imports(include=["tidewise"], exclude=COMPILED, enable_loader_override=False):
        for place, seed in enumerate(SEEDS[name]):
            (corpus / str(place)).write_bytes(seed)
            target(corpus / str(place))

    @atheris.instrument_func
    def one(data):
        file.write_bytes(data)
        with suppress(InputError):
            target(file)

    limits = f"-max_total_time={seconds} -timeout=10 -rss_limit_mb=2048 -artifact_prefix={tempfile.gettempdir()}/"
    atheris.Setup([name, str(corpus), *limits.split()], one)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SEEDS))
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options, failed = parser.parse_args(), False
    if options.inside:
        fuzz(options.names[0], options.seconds, options.inside)
    with tempfile.TemporaryDirectory() as kernels:  # compiled again, with their bounds checked
        variables = {**os.environ, "NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": kernels}
        for name in options.names:
            with tempfile.TemporaryDirectory() as folder:
                command = [
                    sys.executable,
                    "-m",
                    __spec__.name,
                    name,
                    f"--seconds={options.seconds}",
                    "--inside",
                    folder,
                ]
                ended = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
            failed |= bool(ended.returncode)
            told = ended.stdout[-1500:] + ended.stderr[-700:] if ended.returncode else ended.stderr.splitlines()[-1]
            print(f"{name:10} {told}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
