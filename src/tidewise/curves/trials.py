"""Running a user's function at settings, on requests: what each call takes, and what its result is worth."""

import asyncio
import inspect
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tidewise._errors import InputError
from tidewise.allocate.problem import Floats
from tidewise.curves.agreement import agreement, agreement_of_numbers, is_number, plain
from tidewise.curves.journal import Journal

Setting = tuple[int, ...]
"""The place of its value on each axis of the grid."""

GIVEN_UP_AFTER = 5  # failures with no success, on requests that another setting could serve
OUTLIER = 3.0  # a call that takes so many times what its request and its setting usually do was interrupted
HEAVY = 0.75  # the quantile, over the settings, that says how heavy a request is


class Trial(NamedTuple):
    ms: float
    gain: float  # NaN if it failed
    number: bool = False  # `gain` is the result itself, since numbers are judged by their spread over all requests
    error: str = ""


class Table(NamedTuple):
    requests: list[int]  # those that could be judged
    gains: Floats  # (requests, settings); NaN for a failure
    costs_ms: Floats


class Trials:
    """Each pair of setting and request is run once."""

    def __init__(
        self,
        function: Callable[..., Any],
        requests: Sequence[Any],
        grid: Mapping[str, Sequence[Any]],
        score: Callable[[Any, Any], Any] | None,
        on_trial: Callable[[], None],
    ) -> None:
        self._function, self._requests, self._grid, self._score = function, requests, grid, score
        self._on_trial, self._loop = on_trial, asyncio.Runner()
        self.journal = Journal(function, score, grid, requests)
        self.done: dict[Setting, dict[int, Trial]] = {}
        self.timed: dict[Setting, float] = {}
        for setting, request, *trial in self.journal.read():
            if request is None:
                self.timed[tuple(setting)] = trial[0]
            else:
                self.done.setdefault(tuple(setting), {})[request] = Trial(*trial)
        self.reference: Setting = ()
        """The dearest setting, which the others are compared with."""
        self._best: dict[int, Any] = {}
        self._warm: set[Setting] = set()

    def close(self) -> None:
        self._loop.close()

    def named(self, setting: Setting) -> dict[str, Any]:
        return {name: values[place] for (name, values), place in zip(self._grid.items(), setting, strict=True)}

    def rough_ms(self, setting: Setting, count: int) -> float:
        """Its mean time on the first requests, unjudged. NaN if it serves none of them."""
        if setting not in self.timed:
            calls = [self._call(setting, request) for request in range(min(count, len(self._requests)))]
            times_ms = [ms for ms, _, error in calls if not error]
            self.timed[setting] = float(np.mean(times_ms)) if times_ms else math.nan
            self.journal.append([setting, None, self.timed[setting]])
        return self.timed[setting]

    def error_of(self, setting: Setting) -> str:
        return self._call(setting, 0)[2]

    def table(self, settings: Sequence[Setting], count: int) -> Table:
        """Settings take turns to go first, so that neither a cache nor a busy moment favours one."""
        for request in range(count):
            turn = request % len(settings)
            self._run(self.reference, request)
            for setting in (*settings[turn:], *settings[:turn]):
                self._run(setting, request)
        rows = [[self.done[each][request] for each in (self.reference, *settings)] for request in range(count)]
        judges = slice(None if self._score else 1)
        kept = [request for request, row in enumerate(rows) if any(not each.error for each in row[judges])]
        if not kept:
            raise InputError(f"the function fails on every request: {rows[0][0].error}")
        costs_ms, gains, numbers = np.array([[each[:3] for each in rows[at]] for at in kept]).transpose(2, 0, 1)
        if (numeric := numbers[:, 0] > 0).any():
            gains[numeric] = agreement_of_numbers(gains[numeric], gains[numeric, 0])
        return Table(kept, gains[:, 1:], _without_outliers(costs_ms[:, 1:]))

    def _run(self, setting: Setting, request: int) -> None:
        if request not in (own := self.done.setdefault(setting, {})):
            own[request] = self._skipped(setting, request) or self._judged(setting, request)
            self.journal.append([setting, request, *own[request]])
        self._on_trial()

    def _skipped(self, setting: Setting, request: int) -> Trial | None:
        own, reference = self.done[setting], self.done[self.reference]
        if setting == self.reference:
            return None
        if reference[request].error and not self._score:
            return reference[request]
        if all(each.error for each in own.values()):
            failed = [each for at, each in own.items() if not reference[at].error]
            return failed[0] if len(failed) >= GIVEN_UP_AFTER else None
        return None

    def _judged(self, setting: Setting, request: int) -> Trial:
        ms, result, error = self._call(setting, request)
        if error:
            return Trial(ms, math.nan, error=error)
        if self._score:
            score = self._awaited(self._score(self._requests[request], result))
            if not is_number(score := plain(score)) and not isinstance(score, bool):
                raise InputError(f"score returned {score!r:.60} for request {request}; expected a number")
            return Trial(ms, float(score)) if math.isfinite(score) else Trial(ms, math.nan, error=f"score is {score}")
        if request not in self._best:  # the journal does not have it
            self._best[request] = plain(result if setting == self.reference else self._call(self.reference, request)[1])
        if is_number(best := self._best[request]):
            number = plain(result)
            fits = is_number(number) and math.isfinite(number)
            return Trial(ms, float(number), True) if fits else Trial(ms, math.nan, error=f"it gave {number!r:.60}")
        return Trial(ms, agreement(result, best))

    def _call(self, setting: Setting, request: int) -> tuple[float, Any, str]:
        """A setting's first call is not timed, since it may load a model. It is on the request furthest from this."""
        if setting not in self._warm:
            self._warm.add(setting)
            self._call(setting, len(self._requests) - 1 - request)
        began_s = time.perf_counter()
        try:
            result = self._awaited(self._function(self._requests[request], **self.named(setting)))
            result = list(result) if inspect.isgenerator(result) else result
        except Exception as error:
            return 1000 * (time.perf_counter() - began_s), None, f"{type(error).__name__}: {error}"[:200]
        return 1000 * (time.perf_counter() - began_s), result, ""

    def _awaited(self, result: Any) -> Any:
        async def wait(awaitable: Awaitable[Any]) -> Any:
            return await awaitable

        return self._loop.run(wait(result)) if inspect.isawaitable(result) else result


def _without_outliers(costs_ms: Floats) -> Floats:
    """Heavy requests are heavy at several settings, and stay so."""
    if costs_ms.shape[1] < 3:
        return costs_ms
    usual_ms = np.median(costs_ms, axis=0) + 1e-9
    heavy = np.quantile(costs_ms / usual_ms, HEAVY, axis=1, method="lower", keepdims=True)
    return np.minimum(costs_ms, OUTLIER * np.maximum(heavy, 1.0) * usual_ms)
