"""Tidewise beside its rivals on the same baskets: the closing table, and that part of the report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tidewise.demo.surge import TARGET_MS, TIMEOUT_S, Outcome
from tidewise.lab.report import Grid, Section, chart
from tidewise.lab.rivals import judge
from tidewise.lab.run_report import latency_section
from tidewise.lab.schedule import Step


def closing_table(steps: Sequence[Step], outcomes: Sequence[Outcome]) -> Grid:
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
                f"{outcome.cores_used:.0%}",
                f"{outcome.cores_needed(steps):.1f}",
            )
        )
    return Grid(("Deployment", "On time", "p99", "Revenue", "Share", "CPU use", "Cores needed"), rows)


def verdict(outcomes: Sequence[Outcome]) -> str:
    ours, *rivals = outcomes
    found = judge(ours.revenue, {each.name: each.revenue for each in rivals})
    return f"Tidewise answered {ours.on_time:.1%} on time, and earned {found}."


def sections(steps: Sequence[Step], outcomes: Sequence[Outcome]) -> list[Section]:
    run = outcomes[0].run
    on_time = {each.name: each.run.per_second(each.run.on_time(TARGET_MS)) for each in outcomes}
    arrivals = run.per_second(np.ones(len(run.status)))
    revenue = {
        each.name: [(time_s, float(each.revenue[run.planned_s <= time_s].sum())) for time_s, _ in arrivals]
        for each in outcomes
    }
    latency = latency_section({each.name: each.run for each in outcomes}, TARGET_MS, 1000 * TIMEOUT_S)
    return [
        Section(
            "Beside the simple alternatives",
            f"The same {len(run.status):,} baskets, against one process at a time. {verdict(outcomes)} "
            "The rivals are the lowest setting, the top one, and the fixed settings and switches that earn most when "
            "these very baskets are simulated. Settings are named by items retrieved, items ranked finely, "
            "and model. CPU use is of one core, over the run. Cores needed are those that the surge would keep busy.",
            grid=closing_table(steps, outcomes),
        ),
        Section(
            "On time, by deployment",
            "Where a deployment keeps up, its line lies on the arrivals.",
            chart({**on_time, "Arrivals": arrivals}, "Seconds", "Requests a second", dashed="Arrivals"),
        ),
        replace(latency, title="Latency, by deployment"),
        Section(
            "Revenue",
            "What an average basket spent on the products shown on time, added up.",
            chart(revenue, "Seconds", "Dollars"),
        ),
    ]
