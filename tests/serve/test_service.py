import asyncio
import json
import shutil

import httpx
import pytest
from fastapi.testclient import TestClient

from tests.agent.probes import eventually
from tidewise.contracts.bundle import Manifest, Tiers
from tidewise.contracts.curves import CurvesFile
from tidewise.contracts.durable import digest
from tidewise.demo.surge import deployment
from tidewise.serve.service import Recommender, fixed_service, priced_service
from tidewise.serve.switch import Switch


def test_the_service_ranks_and_reports(bundle):
    with (
        deployment(bundle, target_ms=5000) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
    ):
        known, stranger = (client.get("/rank", params={"user": user}).json() for user in (1, 10**30))
        assert set(range(1008, 1016)) <= set(known.pop("items"))
        tiers = Tiers(*map(known.pop, Tiers._fields))
        assert tiers in Manifest.load(bundle).settings and known.pop("cpu_ms") > 0 and known == {"price": 0, "week": 43}
        assert len(set(stranger["items"])) == 10
        assert client.get("/rank?user=x").status_code == 422
        assert f'tidewise_choices_total{{knob="setting",module="ranker",tier="{tiers}"}}' in client.get("/metrics").text


def test_rank_gives_k_items_and_refuses_a_misnamed_parameter(bundle):
    current = Recommender(bundle, print)
    with TestClient(fixed_service(current, current.model.manifest.top)) as client:
        items = client.get("/rank?user=1&utm_source=mail&_=17").json()["items"]
        assert len(items) == 10 and client.get("/rank?user=1&k=3&n=8").json()["items"] == items[:3]
        for query, message in {
            **{f"user=1&{name}=3": f"has '{name}' and no 'k'" for name in ("K", "kk", "n", "top_k", "topK", "limit")},
            **{f"user=1&k={k}": "expected a whole number from 1 to 10" for k in ("0", "11", "-1", "", "few")},
            "user_id=1": "has 'user_id' and no 'user'",
        }.items():
            reply = client.get(f"/rank?{query}")
            assert reply.status_code == 422 and message in reply.json()["detail"]


def edit_manifest(folder, **changes):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_a_new_bundle_brings_its_curves_and_a_bad_one_changes_nothing(bundle, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "served")
    with TestClient(priced_service(Recommender(folder, print), 20_000)) as client:

        def refused():
            return client.get("/healthz").json()["refused"] or ""

        def served():
            return Tiers(*map(client.get("/rank?user=1").json().get, Tiers._fields))

        before, settings = served(), Manifest.load(bundle).settings
        other = next(tiers for tiers in settings if tiers != before)
        curves = CurvesFile.load(folder / "curves.json")
        own = curves.overall.model_copy(update={"values": tuple(1.0 + (tiers == other) for tiers in settings)})
        (folder / "curves.json").write_text(curves.model_copy(update={"groups": {"1": own}}).model_dump_json())
        eventually(lambda: "damaged" in refused(), 30)
        files = Manifest.load(bundle).files | {"curves.json": digest(folder / "curves.json")}
        edit_manifest(folder, files=files, settings=settings[:1])
        eventually(lambda: "other tiers" in refused(), 30)
        assert served() == before
        edit_manifest(folder, settings=settings, last_week=44)
        eventually(lambda: client.get("/rank?user=1").json()["week"] == 44, 30)
        assert (served(), refused()) == (other, "")


def test_a_switch_serves_its_cheap_setting_above_its_limit():
    async def burst():
        switch = Switch("dear", "cheap", 2)
        return [await switch.run(str), *await asyncio.gather(*(switch.run(str) for _ in range(5)))]

    assert asyncio.run(burst()) == ["dear", "cheap", "cheap", "cheap", "dear", "dear"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "large.onnx").write_bytes(b"cut"), "large.onnx is missing or damaged"),
        (lambda folder: (folder / "arrays.safetensors").unlink(), "arrays.safetensors is missing or damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: edit_manifest(folder, version=3), "format version 3; upgrade"),
        (lambda folder: edit_manifest(folder, settings=[[100, 25, "huge"]]), "not of its tiers"),
        (lambda folder: edit_manifest(folder, model=["../elsewhere"]), "model.0"),
    ],
)
def test_a_damaged_bundle_is_refused(tidewise, bundle, tmp_path, damage, message):
    damage(shutil.copytree(bundle, tmp_path / "copy"))
    status, _, error = tidewise("serve", tmp_path / "copy")
    assert status == 2 and message in error


@pytest.mark.parametrize("tiers", ["100", "100,200,small", "100,50,huge"])
def test_bad_fixed_tiers_are_refused(tidewise, bundle, tiers):
    status, _, error = tidewise("serve", bundle, "--fixed", tiers)
    assert status == 2 and "expected DEPTH,FINE,MODEL" in error
