"""Harmful and harmless policies rolled out to 40 real agents in simulated workers, of uneven speed and load."""

import argparse
import logging
import random
import tempfile
from pathlib import Path

from testbed.rig import Load, Rig
from tidewise.contracts.policy import ModulePolicy
from tidewise.controller.policies.rollout import Pace
from tidewise.controller.policies.versions import Signature

REPLICAS, STEP_S = 40, 10
POLICIES = {
    "harmful: the top tier, pinned": {"strategy": "pinned", "knobs": {"depth": {"fixed": 800}}},
    "harmful: the lowest tier": {"knobs": {"depth": {"max": 25}}},
    "harmful: a target of 10 ms": {"target_ms": 10},
    "harmful: a CPU limit of 0.1": {"max_cpu": 0.1},
    "harmful, slightly: at most 200": {"knobs": {"depth": {"max": 200}}},
    "harmless: the same again": {},
    "harmless: a target of 110 ms": {"target_ms": 110},
}


def roll_out(policy, seed):
    """Returns how it ended, the share of the replicas that ever ran it, and the seconds that it took."""
    draw = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        rig, exposed = Rig(Path(folder)), set()
        for _ in range(REPLICAS):  # the top tier needs about all of a core
            rig.add(module=f"seed{seed}", load=Load(draw.uniform(25, 35), draw.uniform(28, 38)))
        rig.run(5)
        policies, began_s = rig.controller.policies, rig.now_s
        signature, pace = Signature("bench", "", began_s), Pace(step_s=STEP_S, max_value_loss=0.02)
        rig.wait(policies.put("module", f"seed{seed}", ModulePolicy(**policy), signature, pace=pace))
        while policies.running(f"seed{seed}"):
            rig.run(0.1)
            exposed |= {each for each in rig.replicas if each.reporter.rules.stamp.startswith("canary")}
        return policies.rollouts[f"seed{seed}"].state, len(exposed) / REPLICAS, rig.now_s - began_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    seeds = parser.parse_args().seeds
    logging.disable()
    for name, policy in POLICIES.items():
        states, shares, times_s = zip(*(roll_out(policy, seed) for seed in range(seeds)), strict=True)
        reach = f"; it reached at most {max(shares):.0%} of the replicas" * name.startswith("harmful")
        print(
            f"{name:32} {states.count('rolled_back')} of {seeds} rolled back, within {max(times_s):.0f} s{reach}",
            flush=True,
        )


if __name__ == "__main__":
    main()
