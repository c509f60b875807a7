"""The same simulated jobs and machines under our policy and under its peers."""

from collections.abc import Callable, Mapping, Sequence

from tidewise.control.fleet.planner import Planner
from tidewise.data.inputs.supply import Supply
from tidewise.lab.fleet.machines import Scene
from tidewise.lab.fleet.peers import Greedy, UniformProgress
from tidewise.lab.fleet.world import KINDS, Outcome, World
from tidewise.lab.report import Grid

POLICIES = {"Tidewise": Planner, "Greedy": Greedy, "Uniform Progress": UniformProgress}


def compare(supply: Supply, scene: Scene, green: bool, on_day: Callable[[], None]) -> dict[str, Outcome]:
    worlds = ((name, kind, World(supply, scene, green=green)) for name, kind in POLICIES.items())
    return {name: world.run(world.planner(kind), on_day) for name, kind, world in worlds}


def summary(outcomes: Mapping[str, Outcome], made_up: Sequence[str]) -> str:
    first = next(iter(outcomes.values()))
    text = (
        f"Simulated: {first.jobs:,} jobs on {first.cores:,} cores. Idle and tidal supply is {first.lent:.0%} of demand."
    )
    return text + f" These traces are made up: {', '.join(made_up)}." * bool(made_up)


def grid(outcomes: Mapping[str, Outcome]) -> Grid:
    columns = [
        {
            "On time": f"{int(10_000 * each.on_time + 1e-6) / 100:.2f}%",  # rounded down, so that 100% means all
            "Cost, beside dedicated": f"{each.cost:.1%}",
            "Useful time": f"{each.useful:.1%}",
            "Restarts a job": f"{each.restarts:.1f}",
            **{f"On {kind}": f"{each.shares[kind]:.0%}" for kind in KINDS},
            "Grams of CO2 a core-hour": f"{each.grams_per_core_hour:.3f}",
        }
        for each in outcomes.values()
    ]
    return Grid(("", *outcomes), [(name, *(column[name] for column in columns)) for name in columns[0]])
