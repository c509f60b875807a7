"""Ways to look at an agent from outside."""

import time

from prometheus_client import REGISTRY


def metric(name, agent, **labels):
    return REGISTRY.get_sample_value(f"tidewise_{name}", {"module": agent._module.name, **labels})


def cost_ms(agent, tier, knob="depth"):
    return 1000 * metric("tier_cost_seconds", agent, knob=knob, tier=str(tier))


def start_shedding(agent):
    """Hold the agent where a long overload would bring it: requests worth under 5 are turned away."""
    module = agent._module
    module.regulator.shedding, module.next_step_ms = True, float("inf")
    for scenario in module.scenarios.values():
        scenario.least_worth = 5.0


def eventually(check, seconds=180):
    """The limit is for a machine so busy that a job at idle priority long gets nothing."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
