"""Stand-ins for the traces that a user does not have. They are not measurements of anything."""

import numpy as np

from tidewise.control.fleet.capacity import DAY_S, HOUR_S
from tidewise.data.inputs.supply import Lives, Series, Supply

DAYS, NAME = 60, "made up"
# The median hours for which each zone is up, and down.
ZONES = {"east": ((0.5, 1.0), (1.0, 0.8)), "west": ((3.0, 0.6), (2.0, 0.6)), "north": ((1.5, 0.7), (0.8, 0.8))}
SPREAD = 1.3  # of the logarithm of those times: most lives are short, and a few are very long


def completed(supply: Supply) -> tuple[Supply, list[str]]:
    """With what it lacks made up, and the names of those parts."""
    random, times_s = np.random.default_rng(0), np.arange(0, DAYS * DAY_S, 300.0)
    tide = np.sin(2 * np.pi * times_s / DAY_S)
    lacking = {"spot machines": supply.spot, "CPU use": supply.use, "carbon": supply.carbon}
    spot = supply.spot or {
        f"{NAME} {region}-{number}": _zone(region, *medians, random)
        for region, zones in ZONES.items()
        for number, medians in enumerate(zones, 1)
    }
    use = supply.use or {NAME: Series(times_s, np.clip(0.4 + 0.15 * tide + random.normal(0, 0.03, len(tide)), 0, 1))}
    carbon = supply.carbon or {NAME: Series(times_s, 300 + 90 * tide)}
    return Supply(spot, use, carbon), [name for name, traces in lacking.items() if not traces]


def _zone(region: str, up_h: float, down_h: float, random: np.random.Generator) -> Lives:
    edges_s = HOUR_S * random.lognormal(np.log([down_h, up_h]), SPREAD, (24 * DAYS, 2)).cumsum().reshape(-1, 2)
    return Lives([(0, start_s, end_s) for start_s, end_s in edges_s.tolist()], DAYS * DAY_S, region)
