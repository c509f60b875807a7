"""1,000 agents in 100 modules against one real controller, whose database holds a full month of history.

The agents are sockets that replay what real links sent, with the links' timing and their two writes to a request.
Each module has two knobs with groups, and belongs to one of ten scenarios of ten modules. One panel is open.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil

from benchmarks.controller.process import controller
from testbed.rig import TOKEN, Load, Ranker
from testbed.trial import CORES
from tidewise.agent.reporting.reporter import JITTER
from tidewise.contracts.report import DIRECTIVE, REPORT, SYNC_PATH, Directive, Report, Rules
from tidewise.controller.storage import schema
from tidewise.controller.storage.history import KEPT_S, Span
from tidewise.controller.storage.store import Store
from tidewise.lab.simulation.events import Events

MODULES = [f"module{number}" for number in range(100)]


def recorded(load):
    """A real agent's registration, and a few of its tallies."""
    reports, events = [], Events()

    def post(_, body):
        reports.append(REPORT.validate_json(body))
        return DIRECTIVE.dump_json(Directive(1.4, Rules()))

    ranker = Ranker(events, "a", "a", load, post)
    events.run_until(16_000)
    return ranker.reporter.builder.registration(), [report.tally for report in reports[-8:]]


def fill_history(folder, tally):
    store, now_s = Store(folder), int(time.time())
    store.migrate()
    point = Span(0, 1.0, tally).point().removeprefix('{"time":0')
    for step, kept_s in KEPT_S.items():
        times = range((now_s - kept_s) // step * step, now_s - step, step)
        rows = [
            {"step": step, "time": at, "subject": f"module {name}", "point": f'{{"time":{at}{point}'}
            for at in times
            for name in MODULES
        ]
        asyncio.run(store.write(store.put(schema.history, rows)))
    store.engine.dispose()


class Fleet:
    def __init__(self, url):
        self.port, self.surging, self.replies, self.syncs = int(url.rpartition(":")[2]), set(), {}, 0
        (self.registration, self.calm), (_, self.surge) = (
            recorded(Load(rate, call_ms=1, scenario="s")) for rate in (40, 300)
        )

    async def agent(self, module, name):
        scenario = f"scenario{MODULES.index(module) // 10}"

        def body(tally, registration=None):
            tally = replace(tally, scenarios={scenario: tally.scenarios["s"]})
            return REPORT.dump_json(Report(module, name, tally, "main 1 00000000", registration), exclude_defaults=True)

        calm, surge = ([body(tally) for tally in tallies] for tallies in (self.calm, self.surge))
        await asyncio.sleep(random.random())
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        sending = body(self.calm[0], replace(self.registration, labels={"host": name}))
        while True:
            began_s = time.monotonic()
            writer.write(
                f"POST {SYNC_PATH} HTTP/1.1\r\nHost: a\r\nAccept-Encoding: identity\r\n"
                f"Content-Length: {len(sending)}\r\n"
                f"authorization: Bearer {TOKEN}\r\ncontent-type: application/json\r\n\r\n".encode()
            )
            writer.write(sending)
            head = await reader.readuntil(b"\r\n\r\n")
            self.replies[module, name] = reply = json.loads(
                await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            )
            self.syncs += 1
            assert reply["rules"], reply
            await asyncio.sleep(began_s + reply["every_s"] * random.uniform(1 - JITTER, 1 + JITTER) - time.monotonic())
            sending = random.choice(surge if module in self.surging else calm)

    async def seconds_until(self, began_s, condition, module=None):
        while not all(condition(reply) for (name, _), reply in self.replies.items() if module in (None, name)):
            await asyncio.sleep(0.02)
        return time.monotonic() - began_s


async def measure(process, url, api, agents, seconds):
    async def timed(path, **query):
        began_s = time.monotonic()
        answer = (await asyncio.to_thread(api.get, path, params=query)).raise_for_status().json()
        return 1000 * (time.monotonic() - began_s), answer

    fleet, watched = Fleet(url), psutil.Process(process.pid)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(fleet.agent(MODULES[each % 100], f"replica{each}")) for each in range(agents)]
        await asyncio.sleep(8)
        began_s, cpu_s, syncs, overviews = time.monotonic(), sum(watched.cpu_times()[:2]), fleet.syncs, []
        while time.monotonic() - began_s < seconds:
            await timed("../panel/status")
            overviews.append((await timed("modules"))[0])
            await asyncio.sleep(1)
        took_s = time.monotonic() - began_s
        print(f"{len(fleet.replies):,} agents, {(fleet.syncs - syncs) / took_s:,.0f} reports a second")
        print(
            f"CPU {(sum(watched.cpu_times()[:2]) - cpu_s) / took_s:.2f} cores; "
            f"the overview in {np.median(overviews):.0f} ms"
        )
        charts = [await timed(f"modules/{name}/history", seconds=86_400) for name in MODULES[::5]]
        charts_ms = [ms for ms, _ in charts]
        print(
            f"A day's chart, {len(charts[0][1]['points'])} points: "
            f"median {np.median(charts_ms):.0f} ms, worst {max(charts_ms):.0f}"
        )

        pins_s, loads_s = [], []
        for trial in range(6):
            await asyncio.sleep(random.random())
            began_s, pinned = time.monotonic(), not trial % 2
            await asyncio.to_thread(api.put, "pin", json={"pinned": pinned})
            pins_s.append(
                await fleet.seconds_until(
                    began_s, lambda reply, pinned=pinned: (reply["rules"].get("strategy") == "pinned") == pinned
                )
            )
        for module in MODULES[1::17]:
            fleet.surging.add(module)
            loads_s.append(
                await fleet.seconds_until(time.monotonic(), lambda reply: reply["suggestion"]["ceiling"] < 1, module)
            )
        print(f"A change of policy reaches all agents: median {np.median(pins_s):.2f} s, worst {max(pins_s):.2f}")
        print(f"A surge shows at all of a module's agents: median {np.median(loads_s):.2f} s, worst {max(loads_s):.2f}")
        print(f"Memory {watched.memory_info().rss / 1e6:.0f} MB")
        for task in tasks:
            task.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fill_history(Path(folder), recorded(Load(call_ms=1))[1][0])
        print(f"The database: {sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6:.0f} MB")
        os.sched_setaffinity(0, CORES[:1])
        with controller(folder) as (process, url, api):
            os.sched_setaffinity(0, CORES[-1:])
            for first in range(0, 100, 10):
                a, b, c, *rest = MODULES[first : first + 10]
                calls = {a: [b, c], b: [rest[:4]], c: rest[4:]}
                api.put(f"scenarios/scenario{first // 10}", json={"target_ms": 200, "calls": calls}).raise_for_status()
            for module in MODULES:
                api.put(f"policies/{module}", json={"target_ms": 100, "max_cpu": 0.5}).raise_for_status()
            asyncio.run(measure(process, url, api, options.agents, options.seconds))


if __name__ == "__main__":
    main()
