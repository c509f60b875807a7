"""A simulated scenario's requests, and the history that its forecast starts from."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.contracts.scenario import MAX_SCENARIOS
from tidewise.control.forecast import DAY_S, SLOTS, Forecast
from tidewise.data.inputs.trace import Trace, read_trace
from tidewise.lab.schedule import from_steps, from_trace
from tidewise.lab.simulation.topology import Topology, Traffic

HISTORY_DAYS = 28


@dataclass(frozen=True)
class Arrivals:
    times_s: Floats
    worths: Floats
    sizes: Floats  # 1 on average
    forecast: Forecast  # on the simulation's clock


def draw_all(topology: Topology, folder: Path, seed: int) -> dict[str, Arrivals]:
    """A trace's path is taken from `folder`."""
    return {
        name: _draw(name, scenario.traffic, folder, topology.sample, MAX_SCENARIOS * seed + place)
        for place, (name, scenario) in enumerate(topology.scenarios.items())
    }


def _draw(name: str, traffic: Traffic, folder: Path, sample: int, seed: int) -> Arrivals:
    forecast, scale = Forecast(DAY_S / traffic.speed), traffic.scale / sample
    try:
        if traffic.trace:
            trace = read_trace(folder / traffic.trace, traffic.rate, traffic.count)
            times_s = from_trace(trace, traffic.speed, scale, traffic.start_s, traffic.seconds or math.inf, seed)
            _recall(forecast, trace, traffic.start_s, traffic.speed, scale)
        else:
            times_s = from_steps([(rate * scale, seconds) for rate, seconds in traffic.steps], seed)
    except InputError as error:
        raise InputError(f"scenarios.{name}.traffic: {str(error).replace('--', '')}") from error
    random, sigma = np.random.default_rng([seed, 1]), traffic.size_sigma
    worths = traffic.value * random.lognormal(0, traffic.value_sigma, len(times_s))
    return Arrivals(times_s, worths, random.lognormal(-(sigma**2) / 2, sigma, len(times_s)), forecast)


def _recall(forecast: Forecast, trace: Trace, start_s: float, speed: float, scale: float) -> None:
    slot_s = DAY_S / SLOTS
    end_s = min(start_s, float(trace.times_s[-1]))
    edges_s = start_s + slot_s * np.arange(
        max(-HISTORY_DAYS * SLOTS, -(start_s // slot_s)), (end_s - start_s) // slot_s + 1
    )
    if len(edges_s) > 1:
        counts, _ = np.histogram(trace.times_s, edges_s, weights=trace.counts)
        for edge_s, count in zip(edges_s.tolist(), counts.tolist(), strict=False):
            forecast.observe((edge_s + slot_s / 2 - start_s) / speed, scale * speed * count / slot_s)
