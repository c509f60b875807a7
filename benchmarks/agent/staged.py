"""One module of a simulator's topology as a real service, configured by JSON in the variable STAGED.

A request's query gives its scenario, value, size and planned time. Faults go by that time, so that they
strike the same requests in every run. The reply lists the tiers served here and downstream.
"""

import asyncio
import json
import os
from contextlib import nullcontext
from urllib.parse import parse_qsl

import aiohttp

from testbed.workload import python_work
from tidewise import Agent
from tidewise.lab.simulation.topology import Topology


class RefusedError(Exception):
    pass


async def reply(send, status, body):
    await send({"type": "http.response.start", "status": status, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


async def outside(scope, receive, send):
    """The service behind remote knobs: it answers after as many ms as the query says."""
    await asyncio.sleep(float(scope["query_string"] or 0) / 1000)
    await reply(send, 200, b"{}")


class Service:
    def __init__(self):
        config = json.loads(os.environ["STAGED"])
        self.name, self.urls, self.fixed = config["module"], config["urls"], config["fixed"]
        self.topology = Topology.model_validate(config["topology"])
        self.specs = self.topology.modules[self.name].knobs
        shares = {
            name: each.model_dump(include={"target_ms", "weight", "floor"})
            for name, each in self.topology.scenarios.items()
        }
        target_ms = max(share["target_ms"] for share in shares.values())
        self.agent = Agent(self.name, target_ms, scenarios=shares, trust=True)
        self.knobs = {
            name: self.agent.knob(name, spec.tiers, spec.gains, remote=spec.remote) for name, spec in self.specs.items()
        }
        self.session = None

    async def __call__(self, scope, receive, send):
        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        try:
            query = scope["query_string"].decode()
            await reply(send, 200, json.dumps(await self.handle(query) if query else {}).encode())
        except RefusedError:
            await reply(send, 503, b"")

    async def handle(self, query):
        asked, tiers = dict(parse_qsl(query)), {}
        scenario, size, time_s = asked["scenario"], float(asked["size"]), float(asked["t"])
        self.agent.tag(scenario=scenario, value=float(asked["value"]))
        for name, spec in self.specs.items():
            if spec.scenarios is not None and scenario not in spec.scenarios:
                continue
            key = f"{self.name}.{name}"
            choice = self.knobs[name].choose(size=size if spec.sized and size != 1 else None)
            with nullcontext(self.fixed[key]) if self.fixed else choice as tier:
                ms = spec.cost_ms[spec.tiers.index(tier)] * (size if spec.sized else 1) * self.slowness(name, time_s)
                await self.get(f"{self.urls['outside']}/?{ms:.3f}") if spec.remote else python_work(ms)
            tiers[key] = tier
        for stage in self.topology.scenarios[scenario].stages.get(self.name, ()):
            for theirs in await asyncio.gather(*(self.call(module, query) for module in stage)):
                tiers |= theirs
        return tiers

    async def call(self, module, query):
        with self.agent.call(module) as call:
            return await self.get(f"{self.urls[module]}/?{query}", call)

    async def get(self, url, call=None):
        async with self.session.get(url, headers=call and call.headers) as response:
            if call:
                call.replied(response.status, response.headers)
            if response.status != 200:
                raise RefusedError
            return json.loads(await response.read())

    def slowness(self, knob, time_s):
        for fault in self.topology.faults:
            if (fault.module, fault.knob) == (self.name, knob) and 0 <= time_s - fault.start_s < fault.seconds:
                return fault.factor
        return 1.0


def asgi():
    service = Service()
    return service if service.fixed else service.agent.asgi(service)
