"""Turning what the caller says about a request into a bid."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tidewise.agent.ledger import Ledger
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.contracts.curves import Curves, Feature, group_key
from tidewise.control.demand import Curve
from tidewise.control.groups import MAX_GROUPS, Key, band

if TYPE_CHECKING:
    from collections.abc import Sequence

MOST = 1e150  # two such numbers still multiply within float64


class Valuer:
    def __init__(self, module: Module, ledger: Ledger, gains: Curve) -> None:
        self._module, self._ledger = module, ledger
        self._by: Sequence[Feature] = ()
        self._groups: dict[str, tuple[float, Curve, float]] = {}
        self._share(1.0, gains)

    def use(self, curves: Curves, columns: Sequence[int]) -> None:
        """`columns` are the places of the knob's tiers in `curves`."""
        groups, usual_cost = {}, sum(curves.overall.costs)
        for key, curve in curves.groups.items():
            size = sum(curve.costs) / usual_cost if usual_cost and any(curve.costs) else 1.0
            groups[key] = (*_factored([curve.values[column] for column in columns]), size)
        self._by, self._groups = curves.by, groups
        self._share(*_factored([curves.overall.values[column] for column in columns]))

    def _share(self, typical: float, gains: Curve) -> None:
        self._typical, self._gains = typical, gains
        self.rising = gains if list(gains) == sorted(gains) else None
        """The knob's own gains, if no tier earns less than the one below."""

    def bid(
        self, value: Any, values: Any, group: Any, size: Any, request: Request | None
    ) -> tuple[float, Curve, float, Key | None]:
        """Returns (worth, gains, size, the key of its group by latency). What is missing or bad is taken as average."""
        ledger, gains = self._ledger, self._gains
        worth: float | None = None
        usual_size = ledger.mean_size
        if group is not None and self._groups:
            try:
                worth, gains, usual_size = self._groups[group_key(self._by, group)]
                usual_size *= ledger.mean_size
            except (LookupError, TypeError, ValueError, OverflowError):
                self._module.faults["unknown_group"] += 1
                worth = self._typical
        if values is not None:
            try:
                numbers = [float(each) for each in values]
            except (TypeError, ValueError, OverflowError):
                numbers = []
            if len(numbers) == len(gains) and all(0 <= each < MOST for each in numbers):
                worth, gains = _factored(numbers)
                ledger.note_worth(worth)
            else:
                self._module.faults["bad_value"] += 1
        elif value is not None and (
            (type(stated := value) is float and 0 <= value < MOST)
            or (stated := number_of(value, self._module)) is not None
        ):
            worth = stated
            ledger.note_worth(stated)
            if request is not None:
                request.worth = stated
        if worth is None:
            if request is not None and request.worth is not None:
                worth = request.worth
            else:
                worth = self._typical if ledger.mean_worth is None else ledger.mean_worth
        # Curves for very many groups, such as one for each user, tell their costs better than a few samples could.
        name = None if group is None or len(self._groups) > MAX_GROUPS else _name(group)
        if size is not None and (stated := number_of(size, self._module)) and stated > 1 / MOST:
            ledger.note_size(stated)
            return worth, gains, stated, (name, band(stated))
        return worth, gains, usual_size, None if name is None else (name, None)

    def guess(self, worth: float | None, group: Any) -> tuple[float, Curve, float]:
        """The (worth, gains, size) that a request will bid here, from what it told an earlier knob."""
        usual_worth, size, _ = self._ledger.usual()
        if group is not None and self._groups:
            with suppress(LookupError, TypeError, ValueError, OverflowError):
                own_worth, gains, own_size = self._groups[group_key(self._by, group)]
                return own_worth if worth is None else worth, gains, own_size * self._ledger.mean_size
        if not self._ledger.bids:
            return self._typical if worth is None else worth, self._gains, size
        return usual_worth if worth is None else worth, self._ledger.usual_gains(), size

    def alike(self, size: float) -> tuple[float, Curve, float]:
        """The bid of a strategy that is blind to value, and perhaps to size."""
        ledger = self._ledger
        usual_size = ledger.mean_size * ledger.groups.typical
        return ledger.mean_worth or self._typical, self._gains, usual_size if self._module.uniform else size


def number_of(given: Any, module: Module) -> float | None:
    """A value or a size, or None if it is none, which is counted."""
    try:
        number = float(given)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if 0 <= number < MOST:
        return number
    module.faults["bad_value"] += 1
    return None


def _name(group: Any) -> Hashable:
    if isinstance(group, str | int):
        return group
    return repr(sorted(group.items(), key=repr) if isinstance(group, Mapping) else group)[:200]


def _factored(values: list[float]) -> tuple[float, Curve]:
    """Split values into the best of them, and each as a share of it."""
    best = max(values)
    if best > 0:
        return best, tuple([value / best for value in values])
    return 1.0, tuple(values)
