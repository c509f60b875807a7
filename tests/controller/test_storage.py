import json
from pathlib import Path

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from sqlalchemy import event, func, select, text

from testbed.rig import Load, Rig, overwrite
from tidewise._errors import InputError
from tidewise.contracts.report import Tally
from tidewise.control.latencies import bucket
from tidewise.controller.storage import schema
from tidewise.controller.storage.history import KEPT_S
from tidewise.controller.storage.store import StorageError, Store

both_databases = pytest.mark.parametrize("rig", ["sqlite", "postgresql"], indirect=True)


@both_databases
def test_the_migrations_make_the_schema_and_a_later_one_is_refused(rig):
    rig.store.migrate()
    with rig.store.engine.begin() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        connection.execute(text("update alembic_version set version_num = 'later'"))
    with pytest.raises(InputError, match="a later release"):
        rig.store.migrate()


def test_a_full_disk_is_said_plainly_loses_nothing_and_stops_no_agent(api, rig):
    (replica,) = rig.add()
    rig.run(1)
    engine = rig.store.engine

    def fill(connection, _):
        connection.execute("pragma max_page_count = 1")  # no more pages than it has

    event.listen(engine, "connect", fill)
    engine.dispose()
    responses = [overwrite(api, "policies/ranker", {"target_ms": ms}, reason="x" * 900) for ms in range(50, 70)]
    written = [each.json()["version"] for each in responses if each.is_success]
    assert responses[-1].status_code == 507 and "disk is full" in responses[-1].json()["detail"]
    rig.run(20)
    assert replica.module.target_ms == 49 + len(written) and not replica.module.faults["controller"]
    assert [each["name"] for each in api.get("alerts").json()] == ["TidewiseStorageFailing"]
    event.remove(engine, "connect", fill)
    engine.dispose()
    assert overwrite(api, "policies/ranker", {}).json() == {"version": len(written) + 1}
    assert [each["version"] for each in api.get("policies/ranker/versions").json()][:0:-1] == written


def test_a_write_that_was_committed_but_not_confirmed_is_found_again(api, rig, monkeypatch):
    write = rig.store.write

    async def lose_the_reply(*writes):
        await write(*writes)
        raise StorageError(ConnectionError("the server closed the connection"))

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "write", lose_the_reply)
        assert api.put("policies/a", json={"target_ms": 1}).status_code == 503
    assert overwrite(api, "policies/a", {"target_ms": 2}).json() == {"version": 2}


@both_databases
def test_history_is_downsampled_truly_and_bounded(rig):
    history, start_s = rig.controller.history, rig.now_s
    for second in range(0, 4 * 3600, 5):
        now_s, spike = start_s + second, second % 120 == 0
        history.close(now_s)
        reading = Tally(2, on_time=100, late=100 * spike, latencies={bucket(10): 100, bucket(500): 100 * spike})
        history.record("module a", reading, {}, 5, now_s)
        if not second % 600:
            rig.wait(history.save(now_s))
    rig.wait(history.save(now_s))
    steps = {
        seconds: rig.wait(history.read("module a", now_s - seconds, now_s, now_s))
        for seconds in (300, 3600, 86400, 1e6)
    }
    assert [step for step, _ in steps.values()] == [1, 10, 120, 1800]
    point = json.loads(steps[86400][1][0])
    assert (point["rate"], point["late"], point["replicas"]) == (104.2, 0.04, 2)
    assert point["p99_ms"] == pytest.approx(500, rel=0.09)  # the mean of the seconds' own would be 30
    table = schema.history.c
    oldest = rig.wait(rig.store.read(select(table.step, func.min(table.time).label("time")).group_by(table.step)))
    assert len(oldest) == 4 and all(now_s - row["time"] <= KEPT_S[row["step"]] for row in oldest)


@both_databases
def test_history_has_what_was_served_and_marks_the_changes(api, rig):
    rig.add(2, load=Load(rate=50), labels={"unit": "a"})
    rig.run(5)
    for path in ("policies/ranker", "units/a", "units/b", "policies/other"):
        api.put(path, json={"knobs": {"depth": {"max": 25}}})
    rig.run(5)
    rig.start()
    rig.add(load=Load(rate=0), labels={"unit": "a"})
    rig.run(0.1)
    history = api.get("modules/ranker/history").json()
    early, late = history["points"][3], history["points"][-1]
    assert (early["knobs"]["depth"]["depth"], early["value"], late["knobs"]["depth"]["depth"], late["value"]) == (
        1,
        1,
        0,
        0.55,
    )
    assert early["rate"] == pytest.approx(100, rel=0.3) and early["cores"] == pytest.approx(0.8, rel=0.3)
    assert {(each["kind"], each["name"]) for each in history["changes"]} == {("module", "ranker"), ("unit", "a")}


@both_databases
def test_a_deleted_scenarios_and_units_changes_stay_in_their_modules_history(api, rig):
    (replica,) = rig.add(load=Load(scenario="met"), labels={"zone": "a"})
    rig.run(2)
    policies = {
        "scenarios/feed": {"target_ms": 150, "calls": {"ranker": []}},
        "scenarios/met": {"target_ms": 150},
        "scenarios/elsewhere": {"target_ms": 150, "calls": {"other": []}},
        "units/old": {"labels": {"zone": "a"}},
        "units/elsewhere": {"labels": {"zone": "c"}},
    }
    for path, policy in policies.items():
        assert api.put(path, json=policy).is_success and api.delete(path).is_success
    replica.up = False
    rig.add(labels={"zone": "b"})
    rig.run(2)
    rig.start()
    changes = {(each["name"], each["version"]) for each in api.get("modules/ranker/history").json()["changes"]}
    assert changes == {(name, version) for name in ("feed", "met", "old") for version in (1, 2)}


@both_databases
@pytest.mark.parametrize(("stopping", "kept_s"), [(True, 1000), (False, 960)])
def test_a_clean_restart_loses_no_history_and_a_crash_under_two_minutes(rig, stopping, kept_s):
    """The first 1,000 s have 100 requests a second, and 500 s after the restart have none."""

    def record(seconds, rate):
        for second in seconds:
            history.close(start_s + second)
            history.record("module a", Tally(1, on_time=rate), {}, 1, start_s + second)
            if not second % 60:
                rig.wait(history.save(start_s + second))

    history, start_s = rig.controller.history, rig.now_s
    record(range(1000), 100)
    rig.wait(history.save(start_s + 999, stopping))
    rig.start()
    history = rig.controller.history
    record(range(1100, 1600), 0)
    history.close(now_s := start_s + 1800)
    rig.wait(history.save(now_s))
    step, (point,) = rig.wait(history.read("module a", now_s - 7 * 86400, now_s, now_s))
    assert step == 1800 and json.loads(point)["rate"] == pytest.approx(100 * kept_s / (kept_s + 500), abs=0.01)


def test_what_could_not_be_saved_waits_and_its_alert_lasts_until_writes_succeed(api, rig, monkeypatch, caplog):
    async def refuse(*_):
        raise StorageError(OSError("No space left on device"))

    def firing():
        return [each["name"] for each in api.get("alerts").json() if not each["ended"]]

    rig.add(load=Load(rate=5))
    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "write", refuse)
        rig.run(10)
    rig.run(2)
    assert len(api.get("modules/ranker/history").json()["points"]) >= 10 and caplog.text.count("Could not save") == 1
    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "write", refuse)
        rig.start()
        assert all(rig.run(0.5) or firing() == ["TidewiseStorageFailing"] for _ in range(70))
    rig.run(32)
    assert firing() == [] and len(api.get("alerts").json()) == 1


@pytest.mark.parametrize("shared", [False, True], ids=["sqlite", "postgresql"])
def test_a_database_of_the_first_schema_keeps_its_policies_and_its_firing_alerts(request, tmp_path, shared):
    database = request.getfixturevalue("new_database") if shared else None
    store, config = Store(tmp_path, database), Config()
    config.set_main_option("script_location", str(Path(schema.__file__).with_name("migrations")))
    summary = "The mean tier of depth fell from 100% to 45%. It looks like more traffic: 300 requests a second."
    alert = {"id": "a", "name": "TidewiseTiersFell", "severity": "warning", "summary": summary, "module": "ranker"}
    alert |= {"cause": "traffic", "began": 1.0, "ended": None}
    version = {"kind": "module", "name": "ranker", "version": 1, "author": "me", "reason": "", "time": 1.0}
    with store.engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        connection.execute(schema.versions.insert().values(**version, policy={"target_ms": 90}))
        connection.execute(schema.modules.insert().values(name="ranker", registration={"target_ms": 100}))
        connection.execute(schema.alerts.insert().values(id="a", began=1.0, alert=alert))
    store.engine.dispose()
    rig, load = Rig(tmp_path, database=database), Load(rate=300)
    rig.add(load=load)
    rig.run(8)
    assert rig.controller.policies.head("module", "ranker").text == "target_ms = 90\n"
    assert [each.id for each in rig.controller.alerts.firing.values()] == ["a"]
    load.rate = 30
    rig.run(12)
    assert not rig.controller.alerts.firing
    rig.store.engine.dispose()
