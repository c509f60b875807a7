"""What each module did over time, in ever coarser steps. Steps are summed from tallies, so percentiles stay true."""

import logging
import math
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from pydantic_core import to_json
from sqlalchemy import delete, select

from tidewise.contracts.report import KnobTally, Tally
from tidewise.control.latencies import quantile_ms
from tidewise.controller.storage import schema
from tidewise.controller.storage.snapshots import Snapshots
from tidewise.controller.storage.store import StorageError, Store

KEPT_S = {1: 15 * 60 + 60, 10: 3 * 3600 + 600, 120: 26 * 3600, 1800: 31 * 86400}  # by step
STEPS = tuple(KEPT_S)
MOST_POINTS = 1500
MOST_KNOBS, MOST_GROUPS = 16, 8  # the busiest, in one point
MOST_UNSAVED = 20_000
TRIM_S = 10
SNAPSHOT_STEP = 120  # when a step of this length or more ends, those that are still open are saved too

logger = logging.getLogger("tidewise.controller")


@dataclass
class Span:
    """A step that is still open."""

    time: int
    seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)
    levels: dict[str, Any] = field(default_factory=dict)  # settings and suggestions, as they last stood

    def point(self) -> str:
        return to_json({"time": self.time, **figures(self.tally, self.seconds), **self.levels}).decode()


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._open: dict[int, dict[str, Span]] = {step: {} for step in STEPS}
        self._unsaved: list[dict[str, Any]] = []
        self._snapshots, self._snapshot_due = Snapshots(store, "history", dict[int, Span]), False
        self._trimmed_s = 0.0

    async def load(self) -> None:
        for subject, spans in (await self._snapshots.read()).items():
            for step, span in spans.items():
                self._open[step][subject] = span
            self._snapshot_due = True  # so that a crash does not bring the finer ones back a second time

    def record(self, subject: str, reading: Tally, levels: dict[str, Any], elapsed_s: float, now_s: float) -> None:
        """`reading` is per second. Call `close` first."""
        self._add(STEPS[0], subject, Span(int(now_s), 1.0, reading, levels), elapsed_s)

    def close(self, now_s: float) -> None:
        for step, coarser in zip(STEPS, (*STEPS[1:], None), strict=True):
            for subject, span in list(self._open[step].items()):
                if span.time != now_s // step * step:
                    self._end(step, subject)
                    if coarser:
                        self._add(coarser, subject, span, 1.0)

    def _add(self, step: int, subject: str, part: Span, weight: float) -> None:
        span = self._open[step].get(subject)
        if span is None:
            span = self._open[step][subject] = Span(part.time // step * step)
        span.seconds += weight * part.seconds
        span.tally.add(part.tally, weight)
        span.levels = part.levels

    def _end(self, step: int, subject: str) -> None:
        span = self._open[step].pop(subject)
        self._unsaved.append({"step": step, "time": span.time, "subject": subject, "point": span.point()})
        self._snapshot_due |= step >= SNAPSHOT_STEP

    async def save(self, now_s: float, stopping: bool = False) -> None:
        """Trimming goes first and alone, since it makes room."""
        table = schema.history.c
        try:
            if abs(now_s - self._trimmed_s) >= TRIM_S:
                self._trimmed_s = now_s
                old = [(table.step == step) & (table.time < int(now_s - kept_s)) for step, kept_s in KEPT_S.items()]
                await self._store.write(*(delete(schema.history).where(each) for each in old))
            await self._write(stopping)
        except StorageError:
            self._bound_unsaved()
            raise

    async def _write(self, stopping: bool) -> None:
        rows = {(row["step"], row["time"], row["subject"]): row for row in self._unsaved}  # the clock may step back
        count, writes = len(self._unsaved), [self._store.put(schema.history, list(rows.values()))] if rows else []
        due, self._snapshot_due = self._snapshot_due, False
        if due or stopping:
            spans: dict[str, dict[int, Span]] = {}
            for step in (step for step in STEPS if stopping or step >= SNAPSHOT_STEP):
                for subject, span in self._open[step].items():
                    spans.setdefault(subject, {})[step] = span
            writes += self._snapshots.replacing(spans)
        try:
            if writes:
                await self._store.write(*writes)
        except StorageError:
            self._snapshot_due |= due
            raise
        del self._unsaved[:count]

    def _bound_unsaved(self) -> None:
        """Points wait for the database to come back. The finest go first, as the coarser ones sum them up."""
        if len(self._unsaved) > MOST_UNSAVED:
            self._unsaved.sort(key=lambda row: (row["step"], row["time"]))
            logger.warning(
                "Dropped %d points of history that could not be saved", len(self._unsaved) - MOST_UNSAVED // 2
            )
            del self._unsaved[: -MOST_UNSAVED // 2]

    async def probe(self, now_s: float) -> None:
        """Write a point that no one reads, to learn whether the database takes writes."""
        row = {"step": STEPS[0], "time": int(now_s), "subject": "probe", "point": "{}"}
        await self._store.write(self._store.put(schema.history, [row]))

    async def read(self, subject: str, start_s: float, end_s: float, now_s: float) -> tuple[int, list[str]]:
        """The finest step that covers the range, and its points as JSON."""
        fits = (step for step in STEPS if now_s - start_s <= KEPT_S[step] and end_s - start_s <= MOST_POINTS * step)
        step, table = next(fits, STEPS[-1]), schema.history.c
        first, last = math.floor(start_s / step) * step, math.floor(end_s)
        query = select(table.time, table.point).where(
            table.subject == subject, table.step == step, table.time.between(first, last)
        )
        points = {row["time"]: row["point"] for row in await self._store.read(query.order_by(table.time))}
        if step > STEPS[0] and (span := self._open[step].get(subject)) and first <= span.time <= last:
            points[span.time] = span.point()
        return step, list(points.values())


def figures(tally: Tally, seconds: float) -> dict[str, Any]:
    """What a tally that spans `seconds` comes to. Outcomes, value and depth are shares."""
    requests = tally.requests
    knobs = sorted(tally.knobs.items(), key=lambda each: -each[1].blocks)
    full_ms = sum(knob.full_ms for _, knob in knobs)
    return {
        "replicas": short(tally.seconds, seconds),
        "rate": short(requests, seconds),
        "on_time": short(tally.on_time, requests),
        "late": short(tally.late, requests),
        "shed": short(tally.shed, requests),
        "failed": short(tally.failed, requests),
        "mean_ms": short(tally.latency_ms, sum(tally.latencies.values())),
        "p99_ms": short(quantile_ms(tally.latencies, 0.99)),
        "cores": short(tally.cpu_ms, 1000 * seconds),
        "price": short(tally.price_s, tally.seconds),
        "floor": short(tally.floor_s, tally.seconds),
        "saved": short(max(full_ms - sum(knob.spent_ms for _, knob in knobs), 0.0), full_ms),
        "value": value_share(tally.earned, tally.offered, tally.failed, requests),
        "knobs": {name: _knob_figures(knob) for name, knob in islice(knobs, MOST_KNOBS)},
    }


def value_share(earned: float, offered: float, failed: float, requests: float) -> float | None:
    """At most the share that did not fail, since a request that fails before its knobs offers no value to lose."""
    succeeded = max(1 - failed / requests, 0.0) if requests else 1.0
    share = short(earned, offered) if succeeded else 0.0
    return None if share is None else short(min(share, succeeded))


def _knob_figures(knob: KnobTally) -> dict[str, Any]:
    groups = sorted(knob.groups.items(), key=lambda each: -each[1].blocks)
    return {
        "depth": short(knob.depth, knob.blocks),
        "mean_ms": short(knob.spent_ms, knob.blocks),
        "groups": {
            name: {"depth": short(group.depth, group.blocks), "mean_ms": short(group.wall_ms, group.blocks)}
            for name, group in islice(groups, MOST_GROUPS)
        },
    }


def short(part: float | None, whole: float = 1.0) -> float | None:
    """A ratio to four figures, or None where there is none."""
    return float(f"{part / whole:.4g}") if part is not None and whole > 0 and math.isfinite(part / whole) else None
