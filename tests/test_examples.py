from fastapi.testclient import TestClient

from examples.service import app


def test_the_example_service_answers_and_exports_metrics():
    with TestClient(app) as client:
        assert client.get("/search?worth=3").json()["depth"] == 800
        assert 'tidewise_choices_total{knob="depth",module="ranker",tier="800"} 1.0' in client.get("/metrics").text
