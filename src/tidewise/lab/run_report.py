"""A replay's outcome as a table and as a report."""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from tidewise.lab.report import Grid, Section, chart, log_chart, write_report
from tidewise.lab.run import Run


def outcome_grid(run: Run, target_ms: float, timeout_ms: float) -> Grid:
    summary = run.summary(target_ms, timeout_ms)
    shares = [f"{summary[name]:.2%}" for name in ("on_time", "late", "shed", "failed")]
    times = [
        "-" if ms is None else f"> {timeout_ms / 1000:g} s" if ms >= timeout_ms else f"{ms:,.1f} ms"
        for ms in (summary["p50_ms"], summary["p99_ms"])
    ]
    header = "Requests", "On time", "Late", "Shed", "Failed", "p50", "p99"
    return Grid(header, [(f"{summary['requests']:,}", *shares, *times)])


def latency_section(runs: Mapping[str, Run], target_ms: float, timeout_ms: float) -> Section:
    lines = {name: run.p99_over_time(timeout_ms) for name, run in runs.items()}
    times_s = [time_s for time_s, _ in next(iter(lines.values()))]
    lines["Target"] = [(times_s[0], target_ms), (times_s[-1], target_ms)]
    return Section(
        "Latency",
        f"The 99th percentile, from each request's planned time. One that failed counts as {timeout_ms:,.0f} ms.",
        log_chart(lines, "Seconds", "ms", dashed="Target"),
    )


def write_run_report(path: Path, url: str, run: Run, target_ms: float, timeout_ms: float) -> None:
    traffic = {
        "Sent": run.per_second(np.ones(len(run.status))),
        "Shed": run.per_second(run.shed),
        "On time": run.per_second(run.on_time(target_ms)),
    }
    sections = [
        Section("Outcome", grid=outcome_grid(run, target_ms, timeout_ms)),
        Section("Traffic", chart=chart(traffic, "Seconds", "Requests a second")),
        latency_section({"p99": run}, target_ms, timeout_ms),
    ]
    parts = urlsplit(url)
    place = parts.netloc.rpartition("@")[2] + parts.path  # reports get passed around; credentials stay out
    write_report(path, f"Replay of {place}", f"A reply within {target_ms:g} ms is on time.", sections)
