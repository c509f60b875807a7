import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidewise.cli.terminal import keep_inputs, needing, notes, progress, show


def simulate(
    file: Annotated[Path, Argument(help="A TOML topology: modules, scenarios with their traffic, and faults.")],
    seed: Annotated[int, Option(min=0)] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    report: Annotated[Path | None, Option(help="Draw latency, tiers and CPU in this HTML file.")] = None,
) -> None:
    """Run the real control code on simulated call chains, traffic and faults."""
    from tidewise.lab.simulation import story
    from tidewise.lab.simulation.topology import read_topology
    from tidewise.lab.simulation.world import World

    topology = read_topology(file)
    traces = (scenario.traffic.trace for scenario in topology.scenarios.values())
    keep_inputs(report, file, *(file.parent / trace for trace in traces if trace))
    if topology.controller:
        with needing("controller"):
            import tidewise.lab.simulation.controller  # noqa: F401
    world = World(topology, file.parent, seed)
    notes.print(f"Simulating {world.seconds:,.0f} s")
    with progress() as bar:
        task = bar.add_task("Simulating", total=world.seconds)
        result = world.run(lambda done_s: bar.update(task, completed=done_s, refresh=True))
    if report:
        story.write_story(report, file.name, seed, topology, result)
        notes.print(f"Wrote {report}")
    if as_json:
        print(json.dumps({"simulated": True, "scenarios": story.figures(topology, result)}))
    else:
        show(story.scenario_grid(topology, result))
