import json
import shutil

import httpx
import pytest

from tidewise.demo.surge import deployment


def test_the_service_ranks_and_reports(bundle):
    with deployment(bundle, None, target_ms=5000) as url, httpx.Client(base_url=url, trust_env=False) as client:
        known, stranger = (client.get("/rank", params={"user": user}).json() for user in (1, 10**30))
        assert set(range(1008, 1016)) <= set(known.pop("items"))
        assert known == {"depth": 1600, "fine": 320, "model": "large", "price": 0}
        assert len(set(stranger["items"])) == 10
        assert client.get("/rank?user=x").status_code == 422
        assert 'tidewise_choices_total{knob="model",module="ranker",tier="large"} 2.0' in client.get("/metrics").text


def edit_manifest(folder, **changes):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "large.onnx").write_bytes(b"cut"), "large.onnx is missing or damaged"),
        (lambda folder: (folder / "arrays.safetensors").unlink(), "arrays.safetensors is missing or damaged"),
        (lambda folder: (folder / "manifest.json").unlink(), "is not a bundle"),
        (lambda folder: edit_manifest(folder, version=2), "format version 2; upgrade"),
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
