"""The allocation problem solved by HiGHS, as a reference for `solve`."""

import numpy as np
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp


def highs(values, costs, budget, whole):
    """The best value with whole tiers, or with fractions of tiers (which equals the dual bound)."""
    count, tiers = values.shape
    one_each = LinearConstraint(sparse.kron(sparse.eye(count), np.ones((1, tiers))), 1, 1)
    return -milp(
        -values.ravel(),
        constraints=[one_each, LinearConstraint(costs.reshape(1, -1), ub=budget)],
        integrality=np.full(values.size, int(whole)),
        bounds=Bounds(0, 1),
        options={"mip_rel_gap": 0},
    ).fun
