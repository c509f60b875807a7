import json

import httpx
import pytest

from testbed.rig import Load
from tidewise.controller.alerts import Webhook


def firing(api):
    return [(each["name"], each["cause"]) for each in api.get("alerts").json() if not each["ended"]]


@pytest.mark.parametrize(
    ("cause", "change"),
    [
        ("traffic", {"rate": 300}),
        ("cost", {"top_ms": 60}),
        ("capacity", {"stolen": 0.85}),
        ("dependency", {"call_ms": 200}),
    ],
)
def test_a_fall_of_tiers_is_named_for_its_cause_and_resolved(api, rig, cause, change):
    load = Load(rate=10, top_ms=2, call_ms=8) if cause == "dependency" else Load(rate=50)
    usual = dict(vars(load))
    rig.add(2, load=load)
    rig.run(15)
    vars(load).update(change)
    rig.run(15)
    assert firing(api) == [("TidewiseTiersFell", cause)]
    vars(load).update(usual)
    rig.run(40 if cause == "dependency" else 10)
    rig.start()
    assert firing(api) == [] and len(api.get("alerts").json()) == 1


def test_replicas_that_die_are_lost_capacity(api, rig):
    load = Load(rate=80)
    _, *dead = rig.add(4, load=load)
    rig.run(15)
    load.rate *= 4
    for replica in dead:
        replica.up = False
    rig.run(15)
    assert firing(api) == [("TidewiseTiersFell", "capacity")]


def test_a_spike_and_a_change_of_policy_are_no_anomaly(api, rig):
    load = Load(rate=40)
    rig.add(load=load)
    rig.run(15)
    load.rate = 600
    rig.run(1)
    load.rate = 40
    rig.run(10)
    api.put("pin", json={"pinned": True})
    rig.run(25)
    assert api.get("alerts").json() == []


def test_the_webhook_gets_alertmanagers_payload_in_order_despite_failures(rig):
    statuses, received = [503, 429], []

    def receive(request):
        if statuses:
            return httpx.Response(statuses.pop())
        received.append(json.loads(request.content))
        return httpx.Response(200)

    webhook = Webhook(
        httpx.AsyncClient(transport=httpx.MockTransport(receive)), "http://127.0.0.1/hook", "http://panel"
    )
    rig.parts["webhook"] = webhook
    rig.start()
    (replica,) = rig.add()
    rig.run(1)
    replica.up = False
    rig.run(20)
    rig.add()
    for _ in range(6):
        rig.run(1)
        rig.wait(webhook.deliver(rig.now_s))
    fired, resolved = received
    assert (fired["version"], fired["status"], resolved["status"]) == ("4", "firing", "resolved")
    assert fired["commonLabels"] == {"alertname": "TidewiseModuleSilent", "severity": "critical", "module": "ranker"}
    (began,), (ended,) = fired["alerts"], resolved["alerts"]
    assert began["fingerprint"] == ended["fingerprint"] and began["endsAt"] == "0001-01-01T00:00:00Z"
    assert began["startsAt"] == ended["startsAt"] < ended["endsAt"] and not webhook.trouble
