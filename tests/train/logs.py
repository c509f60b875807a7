"""Small logs with planted answers."""

import csv
import time

import numpy as np
from sklearn.metrics import roc_auc_score


def clicks(rows=3000, seed=0, labels=("0", "1")):
    """A click depends on the site, on a tag, on the price, and on whether the device's parity is the slot's."""
    random = np.random.default_rng(seed)
    site, device, slot = random.integers([30, 4, 2], size=(rows, 3)).T
    price, tags = random.lognormal(1, 1, rows).round(2), random.integers(12, size=(rows, 2))
    logits = 2.0 * (site % 2) + 1.5 * (tags == 0).any(1) + (price > 3) + 3.0 * (device % 2 == slot) - 3.4
    clicked = random.random(rows) < 1 / (1 + np.exp(-logits))
    return [
        {
            "click": labels[int(clicked[row])],
            "site": f"s{site[row]}",
            "device": str(device[row]),
            "slot": "ab"[slot[row]],
            "tags": "" if row % 7 == 0 else "|".join(f"t{tag}" for tag in tags[row]),
            "price": "" if row % 11 == 0 else str(price[row]),
        }
        for row in range(rows)
    ]


def write(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n", **dialect})
        writer.writeheader()
        writer.writerows(rows)
    return path


def predicted(tidewise, model, data, *flags):
    status, _, error = tidewise("predict", model, data, "--out", model / "scores.csv", *flags)
    assert status == 0, error
    return np.loadtxt(model / "scores.csv", skiprows=1, delimiter=",", ndmin=1)


def auc_of(rows, scores, positive="1"):
    return roc_auc_score([row["click"] == positive for row in rows], scores)


def until(condition, seconds=240):
    end_s = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end_s
        time.sleep(0.02)
    return found
