"""What can be checked of deploy/ without an engine or a cluster."""

import json
import re
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.commands import parse

DEPLOY = Path(__file__).parents[1] / "deploy"
OLDEST = "1.32"
DOCUMENTS = {
    f"{file.stem}-{each['kind']}": each
    for file in sorted(DEPLOY.glob("kubernetes/*.yaml"))
    for each in yaml.safe_load_all(file.read_text())
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_manifests_fit_the_schemas_of_kubernetes(name):
    documents = [DOCUMENTS[name]]
    if name.endswith("RayCluster"):  # its schema comes with the operator, but most of it is pod templates
        groups = [documents[0]["spec"]["headGroupSpec"], *documents[0]["spec"]["workerGroupSpecs"]]
        documents = [{"apiVersion": "v1", "kind": "PodTemplate", "template": each["template"]} for each in groups]
    for document in documents:
        assert kubernetes_validate.validate(document, OLDEST, strict=True)


def test_the_controller_is_started_with_tls_and_flags_that_it_has():
    (container,) = DOCUMENTS["controller-StatefulSet"]["spec"]["template"]["spec"]["containers"]
    default = json.loads(re.search(r"^CMD (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    for arguments in (container["args"], default):
        options = parse(arguments)
        assert options["port"] == container["ports"][0]["containerPort"] and not options["trust_network"]
        assert {str(Path(options[file]).parent) for file in ("tls_cert", "tls_key")} == {"/tls"}
    assert "/tls" in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"


def test_the_autoscaler_follows_a_rule_that_exists():
    metric = DOCUMENTS["autoscaler-HorizontalPodAutoscaler"]["spec"]["metrics"][0]["external"]["metric"]["name"]
    (group,) = yaml.safe_load((DEPLOY / "prometheus-rules.yml").read_text())["groups"]
    assert metric in [rule.get("record") for rule in group["rules"]]
