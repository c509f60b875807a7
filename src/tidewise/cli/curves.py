from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidewise._errors import InputError
from tidewise.cli.terminal import keep_inputs, notes, printable, say, show

FEW_SAMPLES = 100  # under this, a tier's mean is uncertain by a tenth or more of the outcomes' spread


def curves(
    decisions: Annotated[Path, Argument(help="An agent's decision log, or scores: request, tier, value, cost.")],
    outcomes: Annotated[Path | None, Option(help="What requests earned: columns id and value.")] = None,
    out: Annotated[Path, Option(help="The curves file. A log for plan is written beside it.")] = Path("curves.json"),
    by: Annotated[
        list[str] | None,
        Option(help="A column to group by, or COLUMN:BINS for a number. May be repeated.", show_default="group"),
    ] = None,
    knob: Annotated[str | None, Option(help="The knob to fit, if the log has several.")] = None,
) -> None:
    """Fit value and cost per tier for each group of requests."""
    from tidewise.allocate.curves import fit_curves
    from tidewise.contracts.curves import Curves
    from tidewise.lab.fitting import plan_log_beside, write_curves
    from tidewise.lab.report import Grid, figure_text
    from tidewise.tables.decisions import read_decisions

    for output in (out, plan_log_beside(out)):
        keep_inputs(output, decisions, outcomes)
    if out.is_file() and out.stat().st_size:
        try:
            Curves.load(out)
        except InputError as error:
            raise InputError(f"{out} is not a curves file, and would be lost; name another --out") from error
    read = read_decisions(decisions, outcomes, by or (), knob)
    fit = fit_curves(read.evidence)
    log = write_curves(read, fit, out)
    for note in read.notes:
        notes.print(note)
    if not read.evidence.paired and fit.samples.min() < FEW_SAMPLES:
        thin = printable(read.tiers[fit.samples.argmin()])
        notes.print(f"Tier {thin} has few samples, so its value is uncertain. Log for longer, or explore more.")
    say(f"Fitted {len(read.groups):,} group(s) to {len(read.evidence.tiers):,} rows. Over all of them:")
    columns = zip(read.tiers, fit.overall_values, fit.overall_costs, fit.samples, strict=True)
    rows = [(tier, figure_text(value), figure_text(cost), f"{samples:,.0f}") for tier, value, cost, samples in columns]
    show(Grid(("Tier", "Value", "Cost", "Effective samples"), rows))
    say(f"Curves for the agent: {out}")
    say(f"Log for tidewise plan: {log}")
