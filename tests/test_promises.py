"""What a release may not take away: the names in surface.txt, and the files under stored/."""

import inspect
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import tidewise
import tidewise.train
import tidewise.vision
from testbed.rig import TOKEN, Rig
from tests.commands import leaves
from tidewise.agent.metrics import Metrics
from tidewise.controller.api.app import application
from tidewise.controller.policy_file import read_policies
from tidewise.lab.simulation.topology import read_topology
from tidewise.serve.pipeline import Pipeline

HERE = Path(__file__).parent
MADE_FOR_USERS = {"Call", "Knob", "Plan"}  # so their constructors are not public


def signature(function):
    whole = inspect.signature(function)
    kept = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    kept = [each.replace(default=...) if type(each.default) is object else each for each in kept]
    return str(inspect.Signature(kept))


def surface():
    for package in (tidewise, tidewise.train, tidewise.vision):
        for name in package.__all__:
            found, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path if name in MADE_FOR_USERS else path + signature(found)
            members = vars(found) if inspect.isclass(found) else {}
            yield from (f"{path}.{each.name}" for each in (fields(found) if is_dataclass(found) else ()))
            for member in (each for each in members if not each.startswith("_")):
                own = getattr(found, member)
                yield f"{path}.{member}{signature(own) if callable(own) else ''}"
    for path, command in leaves():
        positions = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
        yield " ".join(("tidewise", *path, *positions))
        for flag in (flag for each in command.params if each.param_type_name == "option" for flag in each.opts):
            yield " ".join(("tidewise", *path, flag))
    spec = TestClient(application(lambda: None)).get("/openapi.json").json()
    for path, methods in spec["paths"].items():
        for method, operation in methods.items() if not path.startswith("/api/panel") else ():
            yield f"{method.upper()} {path}"
            queries = [each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"]
            yield from (f"{method.upper()} {path}?{name}" for name in queries)
    for metric in Metrics([])._all:
        yield f"{metric._type} {metric._name}{{{','.join(metric._labelnames)}}}"


def test_the_public_surface_is_the_one_that_is_listed():
    listed, found = set((HERE / "surface.txt").read_text().splitlines()), set(surface())
    assert not sorted(listed - found), "users' programs count on these; keep them working"
    assert not sorted(found - listed), "these would be public for good; if that is meant, add them to surface.txt"


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(HERE / "stored" / name, tmp_path / name)


def test_a_stored_controller_opens_with_its_policies_tokens_and_history(stored):
    rig = Rig(stored("controller"), start_s=1_800_000_030.0)
    headers = {"authorization": f"Bearer {TOKEN}"}
    with TestClient(application(lambda: rig.controller), "http://testserver/api/v1/", headers=headers) as api:
        versions = api.get("policies/ranker/versions").json()
        assert [(each["version"], each["policy"]["target_ms"]) for each in versions] == [(2, 80), (1, 100)]
        assert (versions[0]["author"], versions[0]["reason"]) == ("admin", "Tighter")
        assert api.get("scenarios/feed").json()["policy"]["floor"] == 0.3
        assert {each["name"]: each["role"] for each in api.get("tokens").json()} == {
            "admin": "operator",
            "ci": "viewer",
        }
        points = api.get("modules/ranker/history?seconds=60&end=1800000030").json()["points"]
        assert len(points) >= 3 and all(30 < each["rate"] < 90 for each in points[1:])
    (replica,) = rig.add()
    rig.run(2)
    assert replica.module.target_ms == 80
    rig.store.engine.dispose()


def test_stored_policy_and_topology_files_open():
    policies = read_policies(HERE / "stored/policy/policies.toml")
    assert [name for _, name, _ in policies] == ["ranker", "feed", "old-machines"]
    assert (policies[0][2].knobs["depth"].min, policies[0][2].schedules[0].timezone) == (50, "Europe/Paris")
    assert read_topology(HERE / "stored/topology/chain.toml").scenarios


def test_stored_curves_steer_a_knob():
    agent = tidewise.Agent("stored", target_ms=1000)
    knob = agent.knob("depth", [10, 100], curves=HERE / "stored/curves/curves.json")
    with knob.choose(group="new") as shallow, knob.choose(group="loyal") as deep:
        assert (shallow, deep) == (10, 100)


@pytest.mark.parametrize(
    ("command", "said"), [("curves", "Fitted 2 group(s) to 40 rows"), ("capacity", "40 requests over")]
)
def test_a_stored_decision_log_is_read(tidewise, stored, monkeypatch, command, said):
    monkeypatch.chdir(stored("decisions"))
    status, out, _ = tidewise(command, "decisions.jsonl", *["--outcomes", "outcomes.csv"] * (command == "curves"))
    assert status == 0 and said in out


def test_a_stored_recommender_ranks_as_it_did():
    pipeline = Pipeline(HERE / "stored/recommender")
    assert pipeline.rank(1, pipeline.manifest.top) == [104, 106, 105, 107, 122, 120, 123, 121, 114, 113]
