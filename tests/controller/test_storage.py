import json

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, func, select, text

from testbed.rig import Load
from tidewise._errors import InputError
from tidewise.contracts.report import Tally
from tidewise.control.latencies import bucket
from tidewise.controller import schema
from tidewise.controller.history import KEPT_S
from tidewise.controller.store import StorageError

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
    responses = [
        api.put("policies/ranker", json={"target_ms": ms}, params={"reason": "x" * 900}) for ms in range(50, 70)
    ]
    written = [each.json()["version"] for each in responses if each.is_success]
    assert responses[-1].status_code == 507 and "disk is full" in responses[-1].json()["detail"]
    rig.run(20)
    assert replica.module.target_ms == 49 + len(written) and not replica.module.faults["controller"]
    assert [each["name"] for each in api.get("alerts").json()] == ["TidewiseStorageFailing"]
    event.remove(engine, "connect", fill)
    engine.dispose()
    assert api.put("policies/ranker", json={}).json() == {"version": len(written) + 1}
    assert [each["version"] for each in api.get("policies/ranker/versions").json()][:0:-1] == written


def test_a_write_that_was_committed_but_not_confirmed_is_found_again(api, rig, monkeypatch):
    write = rig.store.write

    async def lose_the_reply(*writes):
        await write(*writes)
        raise StorageError(ConnectionError("the server closed the connection"))

    with monkeypatch.context() as patch:
        patch.setattr(rig.store, "write", lose_the_reply)
        assert api.put("policies/a", json={"target_ms": 1}).status_code == 503
    assert api.put("policies/a", json={"target_ms": 2}).json() == {"version": 2}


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
