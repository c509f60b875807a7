"""Real agents and links in simulated workers, and a real controller, all on a clock that only the rig moves."""

import asyncio
import random
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

from testbed.workload import GAINS, TIERS
from tidewise import Agent
from tidewise.agent.environment import controller_urls
from tidewise.agent.link import Link
from tidewise.agent.request import Shed
from tidewise.contracts.report import DIRECTIVE, REPORT
from tidewise.controller.controller import TICK_S, Controller
from tidewise.controller.store import Store

TOKEN = "the-first-token"
HANDLING_MS, TIMEOUT_MS = 0.15, 2000
STEP_S = 0.1


@dataclass
class Load:
    rate: float = 60.0  # requests a second, to one replica
    top_ms: float = 8.0
    stolen: float = 0.0  # the share of the core that a neighbour takes
    call_ms: float = 0.0  # of a call to another service, at its top tier
    scenario: str | None = None


class Replica:
    """One single-threaded worker. Its clients give up after two seconds."""

    def __init__(self, module, name, load, post=None, labels=None, **options):
        self.load, self.random = load, random.Random(name)
        self.agent = Agent(module, target_ms=100, controller="", **options)
        self.depth = self.agent.knob("depth", TIERS, GAINS, default=400)
        self.lookup = load.call_ms and self.agent.knob("lookup", [1, 2, 4], [0.9, 0.97, 1], remote=True)
        self.module = self.agent._module
        self.now_ms = self.cpu_ms = self._arrived_ms = self._turn_ms = 0.0
        self.module.clock_ms, self.module.cpu_clock_ms = lambda: self.now_ms, lambda: self.cpu_ms
        self.link = Link(self.module, "http://127.0.0.1:1")
        self.link._labels, self.link._random = labels or {}, self.random
        self.link.reset()
        self.link._replica = name
        if post:
            self.link.post = post
        self.served = deque(maxlen=100_000)  # (arrived ms, tier or 0 if shed, latency ms)

    def run_to(self, end_ms):
        while self.load.rate and max(self.now_ms, self._arrived_ms) < end_ms:
            self.now_ms = max(self.now_ms, self._arrived_ms)
            if self.now_ms - self._arrived_ms < TIMEOUT_MS:
                self._serve()
            self._arrived_ms += 1000 * self.random.expovariate(self.load.rate)
        self.now_ms = max(self.now_ms, end_ms)
        if not self.load.rate:
            self._arrived_ms = end_ms
        if self.now_ms >= self._turn_ms:
            self._turn_ms = self.now_ms + 1000 * self.link.turn()

    def _serve(self):
        module, load, tier = self.module, self.load, 0
        request = module.begin(self.now_ms - self._arrived_ms, exclusive=True)
        token = module.request.set(request)
        self.agent.tag(scenario=load.scenario, value=self.random.lognormvariate(0, 1.2))
        self._work(HANDLING_MS)
        try:
            if not request.shed:
                group, weight = self.random.choice([("light", 0.5), ("heavy", 1.5)])
                with self.depth.choose(group=group) as tier:
                    self._work(weight * load.top_ms * tier / TIERS[-1])
                if self.lookup:
                    with self.lookup.choose() as keys:
                        self.now_ms += load.call_ms * keys / 4
        except Shed:
            pass
        self.served.append((self._arrived_ms, tier, module.answer(request)))
        module.request.reset(token)
        module.in_flight.discard(request)

    def _work(self, cpu_ms):
        self.cpu_ms += cpu_ms
        self.now_ms += cpu_ms / (1 - self.load.stolen)

    def lately(self, seconds=1.0):
        """The tiers served, and the share of requests that were on time."""
        recent = [each for each in self.served if each[0] >= self.now_ms - 1000 * seconds]
        return [tier for _, tier, _ in recent], sum(tier > 0 and ms <= 100 for _, tier, ms in recent) / len(recent)


@contextmanager
def in_real_time(replicas, url):
    """Keep the replicas up with the wall clock, and reporting to a real controller."""
    done, began_s = Event(), time.monotonic()

    def serve():
        while not done.wait(0.05):
            for replica in replicas:
                replica.run_to(1000 * (time.monotonic() - began_s))

    for replica in replicas:
        replica.link._urls = controller_urls(url)
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            yield replicas
        finally:
            done.set()
            serving.result()


class Rig:
    def __init__(self, folder, start_s=1_800_000_000.0, database=None, **parts):
        self.store, self.parts = Store(folder, database), parts
        self.store.migrate()
        self.now_s, self.replicas, self.wait = start_s, {}, asyncio.run
        self._steps = self._made = 0
        self.start()

    def start(self):
        """Set `controller` to None to kill it, and call this to start another on the same data."""
        self.controller = Controller(self.store, **self.parts)
        self.wait(self.controller.load(TOKEN, self.now_s))

    def add(self, count=1, module="ranker", load=None, **options):
        load, names = load or Load(), [f"{module}-{self._made + place}" for place in range(count)]
        self._made += count
        replicas = [Replica(module, name, load, self._post, **options) for name in names]
        self.replicas |= dict.fromkeys(replicas, self.now_s)
        return replicas

    def _post(self, body):
        if self.controller is None:
            raise ConnectionRefusedError("Connection refused")
        return DIRECTIVE.validate_json(self.controller.sync(REPORT.validate_json(body), self.now_s))

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.now_s, self._steps = self.now_s + STEP_S, self._steps + 1
            for replica, born_s in self.replicas.items():
                replica.run_to(1000 * (self.now_s - born_s))
            if self.controller and not self._steps % round(TICK_S / STEP_S):
                self.controller.tick(self.now_s)
            if self.controller and not self._steps % round(1 / STEP_S):
                self.wait(self.controller.save(self.now_s))
