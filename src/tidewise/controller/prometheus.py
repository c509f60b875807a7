"""Feedback from a Prometheus that scrapes the agents. The queries are constants: no name ever becomes PromQL."""

import asyncio
import math
from dataclasses import dataclass, field, replace

import httpx
from pydantic import BaseModel, ValidationError

from tidewise.contracts.report import Tally
from tidewise.control.latencies import bucket

TIMEOUT_S = 3.0
FRESH_S = 5.0


def _rate(counter: str, by: str = "module") -> str:
    """Between the last two scrapes, however far apart. The `and` drops a target as soon as a scrape of it fails."""
    return f"sum by ({by}) (irate(tidewise_{counter}[3m]) and tidewise_{counter})"


QUERIES = {
    "outcomes": _rate("requests_total", "module, outcome"),
    "buckets": _rate("request_seconds_bucket", "module, le"),
    "latency": _rate("request_seconds_sum"),
    "cores": _rate("cpu_seconds_total"),
    "served": _rate('knob_seconds_total{at="served"}', "module, knob"),
    "top": _rate('knob_seconds_total{at="top"}', "module, knob"),
    "price": "avg by (module) (tidewise_price)",
    "backlog": "avg by (module) (tidewise_backlog_seconds)",
}


class Sample(BaseModel):
    metric: dict[str, str]
    value: tuple[float, float]


class Vector(BaseModel):
    result: list[Sample]


class Answer(BaseModel):
    data: Vector


@dataclass
class Prometheus:
    client: httpx.AsyncClient
    trouble: str = ""
    _polled_s: float = -math.inf
    _seen: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # module, query, other label

    async def poll(self, now_s: float) -> None:
        answers = await asyncio.gather(*map(self._ask, QUERIES.values()))
        self.trouble = next((answer for answer in answers if isinstance(answer, str)), "")
        if not self.trouble:
            self._polled_s, self._seen = now_s, {}
            for query, samples in zip(QUERIES, answers, strict=True):
                for sample in samples if isinstance(samples, list) else ():
                    labels = sample.metric
                    series = self._seen.setdefault(labels.get("module", ""), {}).setdefault(query, {})
                    series[labels.get("outcome") or labels.get("knob") or labels.get("le", "")] = sample.value[1]

    async def _ask(self, query: str) -> list[Sample] | str:
        """The samples, or what went wrong. That never has the URL, which may hold a password."""
        try:
            async with asyncio.timeout(TIMEOUT_S):
                response = await self.client.get("api/v1/query", params={"query": query})
            if response.is_success:
                return Answer.model_validate_json(response.content).data.result
            return f"it answered {response.status_code}: {response.text[:200].strip()}"
        except (httpx.HTTPError, TimeoutError) as error:
            return f"it cannot be reached ({type(error).__name__})"
        except ValidationError:
            return "its answer is not that of Prometheus's query API"

    def fresh(self, now_s: float) -> bool:
        return abs(now_s - self._polled_s) <= FRESH_S

    def feedback(self, module: str, reported: Tally, now_s: float) -> Tally | None:
        """`reported`, with what Prometheus saw in place of the agents' word. None if that is missing, old or NaN."""
        seen = self._seen.get(module, {})
        sound = all(0 <= value < math.inf for series in seen.values() for value in series.values())
        if not self.fresh(now_s) or not sound or not {"outcomes", "cores", "price"} <= seen.keys():
            return None
        outcomes = seen["outcomes"]
        level = {query: series.get("", 0.0) for query, series in seen.items()}
        served, top = seen.get("served", {}), seen.get("top", {})
        # Work must be as old as the CPU time that it is compared with, or each cut would be made over and over.
        knobs = {
            name: replace(knob, spent_ms=1000 * served.get(name, 0.0), full_ms=1000 * top.get(name, 0.0))
            for name, knob in reported.knobs.items()
        }
        return replace(
            reported,
            knobs=knobs,
            on_time=outcomes.get("on_time", 0.0),
            late=outcomes.get("late", 0.0),
            shed=outcomes.get("shed", 0.0),
            failed=outcomes.get("failed", 0.0),
            latency_ms=1000 * level.get("latency", 0.0),
            latencies=_spread(seen.get("buckets", {})),
            cpu_ms=1000 * level["cores"],
            price_s=level["price"] * reported.seconds,
            backlog_ms_s=1000 * level.get("backlog", 0.0) * reported.seconds,
        )


def _spread(cumulative: dict[str, float]) -> dict[int, float]:
    """Prometheus's few wide buckets, shared evenly among our narrow ones."""
    counts: dict[int, float] = {}
    first, below = 0, 0.0
    for edge_s, total in sorted((float(edge), total) for edge, total in cumulative.items() if edge):
        end = max(first + 1, bucket(1000 * edge_s)) if edge_s < math.inf else first + 1
        if total > below:
            counts |= dict.fromkeys(range(first, end), (total - below) / (end - first))
        first, below = end, max(below, total)
    return counts
