"""What the demo's runs showed: the closing table and the report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tidewise.demo.surge import SURGE, TARGET_MS, TIMEOUT_S, Outcome
from tidewise.lab.report import Grid, Section, chart, log_chart, write_report
from tidewise.lab.run_report import latency_section
from tidewise.lab.schedule import Step


def closing_table(outcomes: Sequence[Outcome]) -> Grid:
    """The first outcome is Tidewise's."""
    rows, ours = [], outcomes[0].revenue.sum()
    for outcome in outcomes:
        p99_ms = np.quantile(np.nan_to_num(outcome.run.latency_ms, nan=np.inf), 0.99, method="higher")
        revenue = outcome.revenue.sum()
        latency = f"{p99_ms:,.0f} ms" if p99_ms < 1000 * TIMEOUT_S else f"> {TIMEOUT_S:g} s"
        rows.append(
            (
                outcome.name,
                f"{outcome.on_time:.1%}",
                latency,
                f"${revenue:,.0f}",
                f"{revenue / (ours or 1):.1%}",
            )
        )
    return Grid(("Deployment", "On time", "p99", "Revenue", "Of Tidewise's"), rows)


def verdict(outcomes: Sequence[Outcome]) -> str:
    ours, best = outcomes[0], max(outcomes[1:], key=lambda outcome: outcome.revenue.sum())
    gains, base = ours.revenue - best.revenue, best.revenue.sum() or 1.0
    margin = 1.96 * gains.std() * len(gains) ** 0.5 / base
    return (
        f"Tidewise answered {ours.on_time:.1%} on time and earned {abs(gains.sum()) / base:.1%} "
        f"{'more' if gains.sum() >= 0 else 'less'} than the best fixed tiers, {best.name.removeprefix('Fixed ')} "
        f"(give or take {margin:.1%}, at 95% over these baskets)."
    )


def write_story(path: Path, steps: Sequence[Step], outcomes: Sequence[Outcome], source: str) -> None:
    ours, run = outcomes[0], outcomes[0].run
    on_time = {each.name: each.run.per_second(each.run.on_time(TARGET_MS)) for each in outcomes}
    tiers = {
        "Retrieved": run.over_time(ours.depth, np.mean),
        "Ranked finely": run.over_time(ours.fine, np.mean),
        "Ranked by the large model": run.over_time(ours.fine * ours.large, np.mean),
    }
    times_s = [time_s for time_s, _ in on_time[ours.name]]
    revenue = {
        each.name: list(
            zip(
                times_s,
                np.cumsum([rate or 0 for _, rate in run.per_second(each.revenue)]) * run.bin_s,
                strict=True,
            )
        )
        for each in outcomes
    }
    sections = [
        Section(
            "Result",
            verdict(outcomes) + " Fixed tiers are named by items retrieved, items ranked finely, and model.",
            grid=closing_table(outcomes),
        ),
        Section(
            "Traffic",
            f"Requests answered within {TARGET_MS:g} ms. Where a deployment keeps up, its line lies on the arrivals.",
            chart(
                {**on_time, "Arrivals": run.per_second(np.ones(len(run.status)))},
                "Seconds",
                "Requests a second",
                dashed="Arrivals",
            ),
        ),
        Section("Tiers", "Items per request under Tidewise, on average.", chart(tiers, "Seconds", "Items")),
        Section(
            "Price",
            "What a CPU-millisecond had to earn before a request would spend it. Where there is no line, it was free.",
            log_chart(
                {"Tidewise": run.over_time((100 * ours.price).round(2), np.median)}, "Seconds", "Cents per CPU-ms"
            ),
        ),
        latency_section({each.name: each.run for each in outcomes}, TARGET_MS, 1000 * TIMEOUT_S),
        Section(
            "Revenue",
            "What baskets spent on products shown on time, added up.",
            chart(revenue, "Seconds", "Dollars"),
        ),
    ]
    summary = (
        f"{len(run.status):,} real baskets from weeks that training never saw, against one serving process: "
        f"{steps[0][0]:g} a second, then {steps[1][0]:g}, then {steps[2][0]:g} again. "
        f"The data is {source}."
    )
    write_report(path, f"Riding a {SURGE}x surge", summary, sections)
