import json
from pathlib import Path

import numpy as np
import pytest

from testbed import upsets
from testbed.upsets import simulate
from tidewise.lab.simulation.topology import Topology
from tidewise.lab.simulation.world import World

SMALL = """
[modules.front]
[modules.back]
knobs.depth = { tiers = [1, 2], gains = [0.5, 1], cost_ms = [1, 2] }
[scenarios.ads]
target_ms = 100
calls = { front = ["back"] }
traffic = { steps = [[50, 2]] }
"""
OTHER = "[scenarios.feed]\ntarget_ms = 50\nfloor = 0.6\ncalls = { back = [] }\ntraffic = { steps = [[1, 9]] }\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL.replace('["back"] }', '["back"], back = ["front"] }'), "scenarios.ads: calls go round in a cycle: "),
        (SMALL.replace('["back"]', '["bakc"]'), "scenarios.ads.calls: unknown module 'bakc'"),
        (SMALL.replace('["back"] }', "[], back = [] }"), "more than one entry"),
        (SMALL + "floor = 0.5\n" + OTHER, "module 'back' add up to 1.1, past the whole of 1: 'ads' 0.5, 'feed' 0.6"),
        (SMALL.replace("target_ms", "target"), "scenarios.ads.target_ms: field required"),
        (SMALL.replace("= 100", "= nan"), "scenarios.ads.target_ms is nan"),
        (SMALL + "flor = 1", "scenarios.ads.flor: there is no such setting"),
        (SMALL.replace("[0.5, 1]", "[1]"), "modules.back.knobs.depth: expected one of gains"),
        (SMALL.replace("[0.5, 1]", "[1, 0.5]"), "modules.back: knob 'depth': gains"),
        (SMALL.replace("steps = [[50, 2]]", 'trace = "none.csv"'), "scenarios.ads.traffic: "),
        (SMALL.replace("[50, 2]", "[1e9, 2]"), "the limits are"),
        (SMALL + '[[faults]]\nkind = "slow"\nmodule = "db"\nstart_s = 0\nseconds = 1', "faults.0: unknown module 'db'"),
        ("sample = 2" + SMALL, "modules.front.replicas is 1"),
        ("version = 2" + SMALL, "version is 2"),
        (SMALL + "[", "not valid TOML"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda each: each[-30:],
)
def test_a_bad_topology_is_named(tidewise, tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    status, out, err = tidewise("simulate", tmp_path / "bad.toml")
    assert (status, out) == (2, "") and message in err


def test_a_seed_fixes_the_result_and_a_trace_is_found_beside_the_file(tidewise, tmp_path):
    (tmp_path / "trace.csv").write_text("time,count\n0,40\n1,300\n2,40\n")
    (tmp_path / "a.toml").write_text(SMALL.replace("steps = [[50, 2]]", 'trace = "trace.csv"'), "utf-8-sig")
    first, again, other = (tidewise("simulate", tmp_path / "a.toml", "--json", "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other
    assert json.loads(first)["scenarios"]["ads"]["requests"] == 380


def test_a_queue_with_no_knob_waits_as_theory_says():
    scenario = {"target_ms": 1000, "calls": {"only": []}, "traffic": {"steps": [[100, 150]]}}
    topology = Topology.model_validate({"modules": {"only": {"handling_ms": 5}}, "scenarios": {"all": scenario}})
    assert simulate(topology)["all"].run.latency_ms.mean() == pytest.approx(5 + 2.5, rel=0.03)  # M/D/1, half busy


def chain(first_gains=(0.2, 0.6, 1), percentile=99, rate=5, seconds=40, replicas=1, **fields):
    def module(gains):
        return {"replicas": replicas, "knobs": {"depth": {"tiers": [1, 2, 3], "gains": gains, "cost_ms": [5, 25, 55]}}}

    modules = {"gate": {}, "first": module(first_gains), "second": module((0.6, 0.8, 1))}
    traffic = {"steps": [[rate, seconds]], "size_sigma": 0.3 * (percentile == "mean")}
    scenario = {"target_ms": 100, "percentile": percentile, "calls": {"gate": ["first", "second"]}, "traffic": traffic}
    return World(Topology.model_validate({"modules": modules, "scenarios": {"ads": scenario}, **fields}), Path(), 0)


def mean_tier(replica):
    return np.average([1, 2, 3], weights=replica.module.knobs[0].meter.served)


@pytest.mark.parametrize("controller", [False, True])
@pytest.mark.parametrize(("gains", "first_wins"), [((0.2, 0.6, 1), True), ((0.9, 0.95, 1), False)])
def test_a_chain_holds_one_target_and_time_goes_to_the_module_that_earns_more(controller, gains, first_wins):
    world = chain(gains, rate=2, seconds=200, controller=controller)
    outcome = world.run().outcomes["ads"]
    lead = mean_tier(world.services["first"][0]) - mean_tier(world.services["second"][0])
    assert outcome.run.on_time(100)[10:].mean() >= 0.99
    assert (lead if first_wins else -lead) > 0.4


@pytest.mark.parametrize("kind", ["slow", "fail"])
def test_one_sick_replica_is_throttled_while_the_others_keep_their_tiers(kind):
    fault = {"kind": kind, "module": "first", "replicas": 1, "start_s": 0, "seconds": 100, "factor": 5}
    world, healthy = (chain(rate=8, seconds=100, replicas=4, faults=faults) for faults in ([fault], []))
    world.run(), healthy.run()
    sick, *well = map(mean_tier, world.services["first"])
    assert sick < 1.3 and np.mean(well) > np.mean([mean_tier(each) for each in healthy.services["first"]]) - 0.3 > 2


def test_a_target_on_the_mean_is_met_through_a_fault_and_tiers_come_back():
    fault = {"kind": "slow", "module": "second", "start_s": 30, "seconds": 20, "factor": 4}
    outcome = chain(percentile="mean", rate=30, seconds=90, replicas=2, faults=[fault]).run().outcomes["ads"]
    windows = [outcome.run.planned_s // 10 == place for place in range(1, 9)]
    assert [outcome.run.latency_ms[each].mean() for each in windows] == pytest.approx([100] * 8, rel=0.05)
    assert outcome.gains[windows[-1]].mean() == pytest.approx(outcome.gains[windows[1]].mean(), abs=0.04)


def test_dearer_requests_are_absorbed():
    figures = upsets.dearer(simulate, 0)
    assert figures["worst second on time"] >= 0.99 and figures["of hindsight after"] >= 0.95


def test_a_slow_dependency_costs_only_its_users():
    figures = upsets.dependency(simulate, 0)
    assert figures["its users on time"] >= 0.99 and figures["others' value kept"] >= 0.99
    assert figures["from 2 s after"] >= 0.98


def test_floors_hold_against_a_richer_surge_which_would_otherwise_take_all():
    kept, lost = upsets.neighbours(simulate, 0), upsets.no_floors(simulate, 0)
    assert kept["others on time"] >= 0.99 and kept["search: of its demand"] >= 0.95
    assert kept["feed: of all spending"] >= 0.3 > 3 * lost["feed: of all spending"]


def test_a_surge_past_the_lowest_tier_sheds_only_the_scenario_that_surges():
    knobs = {"depth": {**upsets.DEPTH, "cost_ms": [4 * ms for ms in upsets.COSTS_MS]}}
    scenarios = {
        "search": {"floor": 0.3, "traffic": {"steps": [[6, 20]]}},
        "ads": {"floor": 0.3, "traffic": {"steps": [[6, 2], [900, 18]], "value": 10}},
    }
    outcomes = simulate(upsets.topology(scenarios, knobs))
    search, ads = outcomes["search"], outcomes["ads"]
    assert search.run.on_time(100).mean() > 0.98 and search.gains.mean() > 0.95
    assert 0.3 < ads.run.shed.mean() < 0.7 and ads.run.on_time(100)[ads.run.served].mean() > 0.98


def test_a_gateway_with_no_knob_sheds_what_it_cannot_relay():
    scenario = {"target_ms": 100, "calls": {"gate": ["back"]}, "traffic": {"steps": [[50, 1], [1000, 5], [50, 2]]}}
    modules = {"gate": {"handling_ms": 1.3}, "back": {}}
    run = simulate(Topology.model_validate({"modules": modules, "scenarios": {"ads": scenario}}))["ads"].run
    assert run.on_time(100)[run.served].mean() > 0.95 and 0.2 < run.shed.mean() < 0.55
    assert run.served[run.planned_s > 7].all()
