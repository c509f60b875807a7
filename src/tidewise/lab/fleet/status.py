"""The tables of `tidewise fleet status`."""

import time
from collections.abc import Sequence

from tidewise.contracts.bulletin import FleetView, JobView
from tidewise.lab.report import Grid, figure_text


def pool_grid(view: FleetView) -> Grid:
    rows = [
        (pool.name, pool.kind, pool.place, f"{pool.price:g}", f"{pool.nodes:,}", f"{pool.held:,g} of {pool.cores:,.1f}")
        for pool in view.pools
    ]
    return Grid(("Pool", "Kind", "Place", "Price", "Nodes", "Cores held"), rows)


def job_grid(jobs: Sequence[JobView]) -> Grid:
    rows = [
        (f"{job.id} {_cut(job.name, 28)}", job.state, _share(job.done), _cut(", ".join(job.nodes), 20), job.reason)
        for job in jobs
    ]
    return Grid(("Job", "State", "Done", "On", "Why"), rows)


def account_grid(job: JobView) -> Grid:
    recoveries = job.recoveries
    rows = {
        "Command": job.name,
        "State": job.state + f": {job.reason}" * bool(job.reason),
        "Exit status": "" if job.status is None else str(job.status),
        "Cluster": job.cluster,
        "On": ", ".join(job.nodes),
        "Done": _share(job.done),
        "Submitted": _clock(job.submitted),
        "Deadline": _clock(job.deadline),
        "Ended": _clock(job.ended),
        "Core-hours": figure_text(job.core_hours),
        "Cost": figure_text(job.cost),
        "Cost on dedicated": figure_text(job.dedicated_cost),
        "Useful time": _share(job.useful),
        "Hot migrations": str(recoveries["migration"]),
        "Task restarts": str(recoveries["task"]),
        "Job restarts": str(recoveries["job"]),
        "Energy, estimated": f"{figure_text(1000 * job.kwh)} Wh",
        "Carbon, estimated": f"{figure_text(1000 * job.carbon_kg)} g",
    }
    return Grid((f"Job {job.id}", ""), [row for row in rows.items() if row[1]])


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "\u2026"


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _clock(time_s: float | None) -> str:
    return "" if time_s is None else time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time_s))
