"""`solve` beside plain NumPy bisection and HiGHS."""

import argparse
import time
import tracemalloc

import numpy as np

from testbed.highs import highs
from tidewise import solve


def workload(count, tiers=8):
    """Log-normal worth, each request with its own bend and its own costs; the budget is 30% of the dearest."""
    rng = np.random.default_rng(0)
    depth = 2.0 ** np.arange(1 - tiers, 1)
    values = rng.lognormal(0, 1.2, (count, 1)) * depth ** rng.uniform(0.1, 0.6, (count, 1))
    costs = 8 * depth * rng.lognormal(0, 0.3, (count, 1))
    return values, costs, 0.3 * costs[:, -1].sum()


def bisection(values, costs, budget):
    rows, low, high = np.arange(len(values)), 0.0, values.max() / costs.min()
    for _ in range(50):
        price = (low + high) / 2
        spent = costs[rows, (values - price * costs).argmax(axis=1)].sum()
        low, high = (price, high) if spent > budget else (low, price)
    return values[rows, (values - high * costs).argmax(axis=1)].sum()


def best_of(repeats, function, *arguments):
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments)
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    problem = workload(1_000_000)
    ours, plan = best_of(3, solve, *problem)
    theirs, value = best_of(3, bisection, *problem)
    tracemalloc.start()
    solve(*problem)
    extra = tracemalloc.get_traced_memory()[1] / (problem[0].nbytes + problem[1].nbytes)
    tracemalloc.stop()
    print(f"1M x 8: solve {ours:.3f} s, bisection {theirs:.2f} s, {theirs / ours:.1f}x")
    print(f"  short of the bound: solve {1 - plan.value / plan.bound:.1e}, bisection {1 - value / plan.bound:.1e}")
    print(f"  extra memory: {extra:.2f}x the input")
    tenfold, _ = best_of(3, solve, *workload(10_000_000))
    print(f"10M x 8: {tenfold:.2f} s, {tenfold / ours:.1f}x the time for 1M")
    for count, whole, field in ((10_000, False, "bound"), (500, True, "value")):
        problem = workload(count)
        ours, plan = best_of(1, solve, *problem)
        theirs, value = best_of(1, highs, *problem, whole)
        difference = getattr(plan, field) / value - 1
        print(f"{count} x 8: {field} differs from HiGHS by {difference:.1e}; {ours:.3f} s against {theirs:.2f} s")


if __name__ == "__main__":
    main()
