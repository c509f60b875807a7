"""What a ranker knows about a user and a candidate item. Training and serving call this same code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Matrix = NDArray[np.float32]

LEVELS = ("item", "kind", "category")
"""A user's past is summed up per item, and per ever wider class of items."""
RECENT_WEEKS = 6.0  # the time constant of the decayed sums
ITEM_FEATURES, USER_FEATURES, PAST_FEATURES = 5, 4, 5
COARSE_FEATURES = 1 + ITEM_FEATURES
FINE_FEATURES = COARSE_FEATURES + USER_FEATURES + len(LEVELS) * PAST_FEATURES


@dataclass(frozen=True)
class Purchases:
    """One entry per line of a basket. Users, items and baskets are numbered from 0."""

    users: Array
    items: Array
    baskets: Array
    weeks: Array
    spend: Array

    def where(self, kept: Array) -> "Purchases":
        return Purchases(*(column[kept] for column in vars(self).values()))

    def baskets_per_user(self, users: int, weights: Array | None = None) -> Array:
        _, firsts = np.unique(self.baskets, return_index=True)
        return np.bincount(self.users[firsts], None if weights is None else weights[firsts], users)


@dataclass(frozen=True)
class Catalogue:
    user_ids: Array
    item_ids: Array
    kinds: Array  # per item, numbered from 0
    categories: Array


class History:
    """Purchases up to some week, summed up for look-up. The user after the last one is any stranger."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self._items, self._users = arrays["item_features"], arrays["user_features"]
        self._levels = [
            tuple(arrays[f"{level}_{part}"] for part in ("of", "starts", "keys", "past")) for level in LEVELS
        ]

    @classmethod
    def of(cls, purchases: Purchases, users: int, kinds: Array, categories: Array) -> "History":
        """`kinds` and `categories` have one entry per item. Features are rates, so any span of weeks will do."""
        users, items = users + 1, len(kinds)
        age = purchases.weeks.max() - purchases.weeks
        recency = np.exp(-age / RECENT_WEEKS)
        baskets = purchases.baskets_per_user(users)
        recent_baskets = purchases.baskets_per_user(users, recency)
        arrays: dict[str, Array] = {}
        for level, classes in zip(LEVELS, (np.arange(items), kinds, categories), strict=True):
            pairs, rows = np.unique(purchases.users * items + classes[purchases.items], return_inverse=True)
            owners = pairs // items
            last = np.full(len(pairs), np.inf)
            np.minimum.at(last, rows, age)
            past = [
                np.bincount(rows) / (baskets[owners] + 1),
                np.bincount(rows, purchases.spend) / (baskets[owners] + 1),
                np.bincount(rows, recency) / (recent_baskets[owners] + 1),
                np.bincount(rows, recency * purchases.spend) / (recent_baskets[owners] + 1),
                1 / (1 + last),
            ]
            arrays[f"{level}_of"] = classes.astype(np.int64)
            arrays[f"{level}_starts"] = np.searchsorted(owners, np.arange(users + 1))
            # A last row of zeros stands for what a user never bought.
            arrays[f"{level}_keys"] = np.append(pairs % items, -1)
            arrays[f"{level}_past"] = np.vstack([np.stack(past, 1), np.zeros(PAST_FEATURES)]).astype(np.float32)

        def per_item(weights: Array | None = None) -> Array:
            return np.bincount(purchases.items, weights, items)

        buyers = np.bincount(arrays["item_keys"][:-1], minlength=items)
        item_features = [
            per_item() / baskets.sum(),
            per_item(recency) / recent_baskets.sum(),
            per_item(recency * purchases.spend) / recent_baskets.sum(),
            per_item(purchases.spend) / np.maximum(per_item(), 1),
            1 - buyers / np.maximum(per_item(), 1),
        ]
        user_features = [
            baskets / (age.max() + 1),
            recent_baskets,
            np.bincount(purchases.users, minlength=users) / (baskets + 1),
            np.bincount(purchases.users, purchases.spend, users) / (baskets + 1),
        ]
        arrays["item_features"] = np.stack(item_features, 1).astype(np.float32)
        arrays["user_features"] = np.stack(user_features, 1).astype(np.float32)
        return cls(arrays)

    def coarse(self, items: Array, cosines: Matrix) -> Matrix:
        """(items, COARSE_FEATURES): nothing here needs a search in the user's past."""
        features = np.empty((len(items), COARSE_FEATURES), np.float32)
        features[:, 0], features[:, 1:] = cosines, self._items.take(items, axis=0)
        return features

    def fine(self, user: int, items: Array, cosines: Matrix) -> Matrix:
        """(items, FINE_FEATURES)."""
        features = np.empty((len(items), FINE_FEATURES), np.float32)
        features[:, 0], features[:, 1:COARSE_FEATURES] = cosines, self._items.take(items, axis=0)
        at = COARSE_FEATURES + USER_FEATURES
        features[:, COARSE_FEATURES:at] = self._users[user]
        for classes, starts, keys, past in self._levels:
            wanted, start = classes.take(items), starts[user]
            rows = keys[start : starts[user + 1]].searchsorted(wanted) + start
            rows[(rows == starts[user + 1]) | (keys.take(rows) != wanted)] = -1
            features[:, at : at + PAST_FEATURES] = past.take(rows, axis=0)
            at += PAST_FEATURES
        return features
