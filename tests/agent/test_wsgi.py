import flask
import pytest

from tests.agent.probes import start_shedding


def shop(agent):
    knob, app = agent.knob("depth", [1, 2]), flask.Flask(__name__)

    @app.get("/<float:value>")
    def rank(value):
        with knob.choose(value=value) as depth:
            return {"depth": depth}

    app.wsgi_app = agent.wsgi(app.wsgi_app)
    start_shedding(agent)
    return app.test_client()


@pytest.mark.parametrize("fallback", [{"depth": 0}, flask.Response('{"depth": 0}', mimetype="application/json")])
def test_a_fallback_takes_the_place_of_503(new_agent, fallback):
    assert shop(new_agent(shed=fallback)).get("/1.0").json == {"depth": 0}


def test_a_generators_body_streams_whole_and_is_closed_when_the_client_leaves(new_agent):
    closed = []

    def app(environ, start_response):
        start_response("200 OK", [])
        try:
            yield from (b"a", b"b", b"c")
        finally:
            closed.append(True)

    app = new_agent().wsgi(app)
    assert b"".join(app({}, lambda *_: None)) == b"abc"
    (unread := app({}, lambda *_: None)).close()
    assert closed == [True, True] and not list(unread)
