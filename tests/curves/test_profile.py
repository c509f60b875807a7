"""`profile` on functions with planted answers. They move a fake clock, so that no test is timed."""

import asyncio
import json
import math
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest

from tidewise import Agent, Curves, profile
from tidewise._errors import InputError
from tidewise.curves import trials
from tidewise.curves.agreement import agreement

GRID = {"depth": [10, 20, 40], "model": ["small", "large"]}
TIERS = [{"depth": depth, "model": "small"} for depth in (10, 20, 40)]


class Clock:
    ms = calls = 0

    def perf_counter(self):
        return self.ms / 1000

    def spend(self, ms):
        self.ms, self.calls = self.ms + ms, self.calls + 1


@pytest.fixture(autouse=True)
def clock(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(trials, "time", clock := Clock())
    return clock


@pytest.fixture
def search(clock):
    """The large model costs five times as much, and ranks just the same."""

    def search(request, depth, model):
        clock.spend(depth * (1 if model == "small" else 5))
        scores = np.random.default_rng(request).random(40)[:depth]
        return [(int(item), float(scores[item]) + (model == "large")) for item in np.argsort(-scores)[:5]]

    return search


def test_it_keeps_the_settings_that_no_cheaper_one_matches_and_an_agent_spends_by_them(search, tmp_path):
    found = profile(search, range(50), GRID)
    assert found.tiers == TIERS and found.costs == pytest.approx([10, 20, 40])
    assert 0.2 < found.gains[0] < found.gains[1] < found.gains[2] == 1 and "overstate" in str(found)
    assert "depth=40, model=large" in found.save(tmp_path / "curves.json").read_text()
    curves = Curves(tmp_path / "curves.json")
    assert curves.tiers == TIERS and curves.values() == pytest.approx(found.gains, rel=1e-4)
    agent = Agent("profiled", 1000)
    knob = agent.knob("setting", curves.tiers, curves=tmp_path / "curves.json", costs=found.costs)
    for agent._module.common.price, agent._module.next_step_ms, tier in ((0, math.inf, 2), (1, math.inf, 0)):
        with knob.choose() as setting:
            assert setting == TIERS[tier]


def test_the_dearest_setting_is_found_in_any_order(search):
    found = profile(search, range(50), {"model": ["large", "small"], "depth": [20, 40, 10]})
    assert found.tiers == TIERS and found.gains[-1] == 1


def test_an_async_function_runs_inside_a_loop_or_outside(search):
    async def later(request, **setting):
        await asyncio.sleep(0)
        return search(request, **setting)

    async def notebook():
        return profile(later, range(20), GRID)

    assert profile(later, range(20), GRID).tiers == asyncio.run(notebook()).tiers == TIERS


def test_noise_buys_no_tier(clock, tmp_path):
    def answer(request, effort):
        clock.spend(effort)
        return min(effort, 2) + np.random.default_rng([request, effort]).normal()

    found = profile(answer, range(200), {"effort": [1, 2, 3, 4]}, score=lambda _, result: result)
    assert found.tiers == [{"effort": 1}, {"effort": 2}] and found.gains == pytest.approx([0.5, 1], abs=0.1)
    found.save(tmp_path / "curves.json")
    with Agent("plain", 1e6).knob("effort", [1, 2], curves=tmp_path / "curves.json").choose() as effort:
        assert effort == 2


def test_a_setting_that_raises_is_reported_and_the_run_goes_on(search, capsys):
    def fragile(request, depth, model):
        if (depth, model) == (40, "large") or request == 7:
            raise MemoryError("too deep")
        return search(request, depth, model)

    found = profile(fragile, range(30), GRID)
    assert found.tiers == TIERS[:2] and "29 of 30 requests" in str(found)  # the dearest that works has a depth of 20
    assert "MemoryError: too deep" in " ".join(capsys.readouterr().err.split())
    with pytest.raises(InputError, match=r"every setting.*TypeError"):
        profile(lambda request: 1, range(5), GRID)


def test_a_run_that_is_stopped_goes_on_and_the_next_starts_afresh(search, clock):
    stop_at = [250]

    def stoppable(request, **setting):
        if clock.calls == stop_at[0]:
            raise KeyboardInterrupt
        return search(request, **setting)

    with pytest.raises(KeyboardInterrupt):
        profile(stoppable, range(50), GRID)
    stop_at[0], clock.calls = -1, 0
    resumed, calls = profile(stoppable, range(50), GRID), clock.calls
    assert calls < 100 and profile(stoppable, range(50), GRID).gains == resumed.gains and clock.calls > calls + 300


def test_a_large_grid_is_searched_to_near_its_frontier(clock):
    def truth(a, b, c, d):
        return 1 + a * b + 3 * c + 5 * d, (1 - 0.7**a) * (1 - 0.5**b) * (1 - 0.3 * 0.8**c)

    def work(_, **setting):
        clock.spend(truth(**setting)[0])
        return truth(**setting)[1]

    found = profile(work, range(4), dict.fromkeys("abcd", range(1, 11)), score=lambda _, result: result)
    assert clock.calls < 1500 and all(each["d"] == 1 for each in found.tiers)
    costs, gains = truth(*np.indices([10] * 4).reshape(4, -1) + 1)
    for budget in (15, 25, 50, 100):
        reached = max(gain for cost, gain in (truth(**each) for each in found.tiers) if cost <= 1.1 * budget)
        assert reached > 0.95 * gains[costs <= budget].max()


def test_features_give_each_request_its_own_curve(clock, tmp_path):
    def answer(request, model):
        clock.spend(1 if model == "small" else 10)
        return "yes" if model == "large" or request % 3 else "no"

    def features(request):
        return {"topic": "easy" if request % 3 else "hard"}

    profile(answer, range(120), {"model": ["small", "large"]}, features=features).save(tmp_path / "curves.json")
    curves = Curves(tmp_path / "curves.json")
    assert [curves.values(features(each)) for each in (0, 1)] == [pytest.approx(v, abs=0.05) for v in ([0, 1], [1, 1])]


@pytest.mark.parametrize(
    ("classes", "gain"), [(False, pytest.approx(0.98, abs=0.01)), (True, 0.5)], ids=["amounts", "classes"]
)
def test_whole_numbers_are_amounts_or_classes(clock, classes, gain):
    def answer(request, exact):
        clock.spend(1 + exact)
        return request % 4 + (not exact and request % 2) if classes else request + (not exact)

    assert profile(answer, range(100), {"exact": [False, True]}).gains == [gain, 1]


@pytest.mark.parametrize(
    ("results", "best"),
    [
        ([[9, 8, 7], [3, 9, 8], [1, 9, 8], [2, 1, 3]], [1, 2, 3]),
        ([[], [{"id": "b", "score": 0.1}], [{"id": "a", "score": 0.2}]], [{"id": "a", "score": 1.0}, {"id": "b"}]),
        (["no", "the dog ran", "the cat ran"], "The cat sat"),
        ([None, "dog"][1:], "cat"),
        ([np.array([-1.0, 0.0]), np.array([0.8, 0.3])], np.array([1.0, 0.0])),
        ([{"items": [5], "took": 1}, {"items": [2, 1], "took": 1}], {"items": [1, 2], "took": 9}),
        ([("dog", 0.9)], ("cat", 0.9)),
    ],
)
def test_agreement_rises_from_nothing_to_all(results, best):
    scores = [agreement(each, best) for each in (*results, best)]
    assert scores == sorted(set(scores)) and (scores[0], scores[-1]) == (0, pytest.approx(1))


@pytest.mark.parametrize(
    ("requests", "grid", "message"),
    [([], GRID, "0 requests"), ("abc", GRID, "requests is"), ([1, 2], {}, "grid is"), ([1, 2], {"m": "ab"}, "'m'")],
)
def test_bad_arguments_are_named(search, requests, grid, message):
    with pytest.raises(InputError, match=message):
        profile(search, requests, grid)


@pytest.mark.parametrize("flags", [(), ("--post", "--result", "found.hits")])
def test_the_command_profiles_a_url(tidewise, search, tmp_path, flags):
    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            asked = json.loads(body) if body else dict(parse_qsl(urlsplit(self.path).query))
            hits = search(len(asked["q"]), int(asked["depth"]), asked["model"])
            self.send_response(200 if self.headers["x-key"] == "k" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"depth": asked["depth"], "found": {"hits": hits}}).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    (tmp_path / "q.csv").write_text("q\n" + "\n".join("a&b" + "x" * size for size in range(20)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        command = "profile", f"http://127.0.0.1:{server.server_port}/s", "--requests", tmp_path / "q.csv", *flags
        command += "--tiers", "depth=10,20,40", "--tiers", "model=small,large", "--out", tmp_path / "c.json"
        refused, served = tidewise(*command), tidewise(*command, "--header", "X-Key: k")
        server.shutdown()
    assert refused[0] == 2 and "status 401" in refused[2]
    assert served[0] == 0 and Curves(tmp_path / "c.json").tiers == TIERS
