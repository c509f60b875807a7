"""The same baskets, through calm, a tenfold surge and calm, against one deployment after another."""

import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidewise.allocate.problem import Floats
from tidewise.contracts.bundle import Manifest, Tiers
from tidewise.demo.journey import Basket
from tidewise.lab.replay import replay
from tidewise.lab.run import Run
from tidewise.lab.schedule import Step
from tidewise.lab.servers import fetch, free_port, running

TARGET_MS = 100.0
TIMEOUT_S = 1.0
SURGE = 10
CALM_S, SURGE_S = 2.5, 6.0
CALM_LOAD = 0.5  # of one core at the top tiers, as a team would provision
CALIBRATION_REQUESTS = 150


@dataclass(frozen=True)
class Outcome:
    """Arrays have one entry per request, NaN where there was no slate."""

    name: str
    run: Run
    slate_revenue: Floats
    depth: Floats
    fine: Floats
    large: Floats  # 1 if the top model scored it
    price: Floats

    @property
    def on_time(self) -> float:
        return float(self.run.on_time(TARGET_MS).mean())

    @property
    def revenue(self) -> Floats:
        return np.where(self.run.on_time(TARGET_MS), self.slate_revenue, 0.0)


def deployment(
    bundle: Path, tiers: Tiers | None, target_ms: float = TARGET_MS, environment: Mapping[str, str] | None = None
) -> AbstractContextManager[str]:
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "tidewise",
        "serve",
        str(bundle),
        "--port",
        str(port),
        "--target-ms",
        str(target_ms),
    ]
    return running(
        [*command, *(["--fixed", str(tiers)] if tiers else [])], port, environment or {"TIDEWISE_CONTROLLER": ""}
    )


def calibrate(bundle: Path, baskets: Sequence[Basket], stretch: float = 1) -> list[Step]:
    """Rates for this machine: the calm keeps the top tiers half busy."""
    took_s = []
    with deployment(bundle, Manifest.load(bundle).top) as url:
        for basket in baskets[:CALIBRATION_REQUESTS]:
            start_s = time.perf_counter()
            fetch(f"{url}/rank?user={basket.household}")
            took_s.append(time.perf_counter() - start_s)
    rate = max(1, round(CALM_LOAD / float(np.median(took_s))))
    return [(rate, stretch * CALM_S), (SURGE * rate, stretch * SURGE_S), (rate, stretch * CALM_S)]


def ride(
    bundle: Path,
    tiers: Tiers | None,
    baskets: Sequence[Basket],
    planned_s: Floats,
    on_progress: Callable[[Run, int], None] | None = None,
) -> Outcome:
    """Replay against fixed `tiers`, or against Tidewise if None."""
    top_model, bodies = Manifest.load(bundle).top.model, dict[int, bytes]()
    with deployment(bundle, tiers) as url:
        run = replay(
            lambda index: f"{url}/rank?user={baskets[index % len(baskets)].household}",
            planned_s,
            TIMEOUT_S,
            bodies.__setitem__,
            on_progress,
        )
    columns = np.full((len(planned_s), 5), np.nan)
    for index, body in bodies.items():
        reply = json.loads(body)
        revenue = baskets[index % len(baskets)].revenue(reply["items"])
        columns[index] = revenue, reply["depth"], reply["fine"], reply["model"] == top_model, reply["price"]
    return Outcome(name_of(tiers), run, *columns.T)


def rivals(manifest: Manifest) -> list[Tiers]:
    """The lowest tiers, the top ones, and for each model about the most that can outlast the surge."""
    depth, fine, (small, *_, large) = manifest.depth, manifest.fine, manifest.model
    return [manifest.lowest, Tiers(depth[-1], fine[3], small), Tiers(depth[-2], fine[2], large), manifest.top]


def latest(run: Run, sent: int) -> str:
    """The last half second of requests whose deadlines have passed."""
    end_s = run.planned_s[sent] - TARGET_MS / 1000
    recent = (run.planned_s > end_s - 0.5) & (run.planned_s <= end_s)
    return f"{2 * recent.sum():5d} a second, {run.on_time(TARGET_MS)[recent].sum() / max(recent.sum(), 1):4.0%} on time"


def name_of(tiers: Tiers | None) -> str:
    return f"Fixed {tiers}" if tiers else "Tidewise"
