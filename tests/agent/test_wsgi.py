import flask
import pytest

from tests.agent.probes import metric, start_shedding


def shop(agent):
    knob, app = agent.knob("depth", [1, 2]), flask.Flask(__name__)

    @app.get("/<float:value>")
    def rank(value):
        with knob.choose(value=value) as depth:
            return {"depth": depth}

    app.wsgi_app = agent.wsgi(app.wsgi_app)
    start_shedding(agent)
    return app.test_client()


def test_the_least_valuable_get_503(new_agent, caplog):
    agent = new_agent()
    client = shop(agent)
    refused = client.get("/1.0")
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert client.get("/10.0").json == {"depth": 2}
    assert not caplog.records
    assert metric("requests_in_flight", agent) == 0


@pytest.mark.parametrize("fallback", [{"depth": 0}, flask.Response('{"depth": 0}', mimetype="application/json")])
def test_a_fallback_takes_the_place_of_503(new_agent, fallback):
    assert shop(new_agent(shed=fallback)).get("/1.0").json == {"depth": 0}
