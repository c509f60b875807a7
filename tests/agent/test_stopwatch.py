"""What the agent learns a tier costs. Work here is a set amount of CPU time, so a busy machine changes little."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.workload import native_work, python_work
from tests.agent.probes import cost_ms
from tests.agent.test_asgi import call, reply


@pytest.mark.parametrize("work", [python_work, native_work])
def test_overlapping_threads_are_charged_their_own_work(new_agent, work):
    agent = new_agent()
    knob = agent.knob("depth", [1, 10])

    def handle(number):
        with knob.choose(values=[1, 0] if number % 2 else [0, 1]) as tier:
            work({1: 3, 10: 6}[tier])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(handle, range(80)))
    assert (cost_ms(agent, 1), cost_ms(agent, 10)) == pytest.approx((3, 6), rel=0.25)


@pytest.mark.parametrize("callers", [1, 4])
def test_work_handed_to_other_threads_is_counted(new_agent, callers):
    agent = new_agent()
    knob = agent.knob("depth", [5])

    def handle(_):
        with knob.choose():
            workers.submit(native_work, 5).result()

    with ThreadPoolExecutor(1) as workers, ThreadPoolExecutor(callers) as pool:
        list(pool.map(handle, range(80)))
    assert cost_ms(agent, 5) == pytest.approx(5, rel=0.3)


@pytest.mark.parametrize("clients", [1, 8])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_block_that_awaits_is_charged_its_work_and_not_its_wait(new_agent, clients, elsewhere):
    agent = new_agent()
    knob, held_ms = agent.knob("depth", [3]), []

    async def app(scope, receive, send):
        with knob.choose():
            await asyncio.sleep(0.02)
            began_s = time.perf_counter()
            await asyncio.to_thread(native_work, 3) if elsewhere else python_work(3)
            held_ms.append(3 if elsewhere else 1000 * (time.perf_counter() - began_s))  # more, on a busy machine
        await reply(send)

    async def client(app):
        for _ in range(12):
            await call(app)

    async def main(app):
        await asyncio.gather(*(client(app) for _ in range(clients)))

    asyncio.run(main(agent.asgi(app)))
    assert 2.4 < cost_ms(agent, 3) < 2 + max(held_ms)


def test_a_block_that_stalls_the_loop_is_charged_for_the_stall(new_agent):
    agent = new_agent()
    knob = agent.knob("depth", [1])

    async def main():
        for _ in range(5):
            with knob.choose():
                time.sleep(0.01)

    asyncio.run(main())
    assert cost_ms(agent, 1) >= 10


def test_a_remote_knob_spends_the_deadline_and_no_cpu(new_agent):
    agent = new_agent(target_ms=100)
    knob = agent.knob("depth", [10, 150], remote=True)
    now_ms, tiers = 0.0, []
    agent._module.clock_ms = lambda: now_ms
    for _ in range(20):
        with knob.choose(value=1) as tier:
            now_ms += tier
            tiers.append(tier)
    assert tiers[0] == 150 and set(tiers[2:]) == {10}
    assert cost_ms(agent, 150) == agent.price == 0
