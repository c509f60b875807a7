from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidewise._errors import InputError
from tidewise.cli.terminal import keep_inputs, names, notes, printable, say, show

FEW_SAMPLES = 100  # under this, a tier's mean is uncertain by a tenth or more of the outcomes' spread


def curves(
    decisions: Annotated[Path, Argument(help="An agent's decision log, or scores: request, tier, value, cost.")],
    outcomes: Annotated[
        Path | None, Option(help="What requests earned: columns id and value, and for scores tier.")
    ] = None,
    out: Annotated[Path, Option(help="The curves file. A log for plan is written beside it.")] = Path("curves.json"),
    by: Annotated[
        list[str] | None,
        Option(help="A column to group by, or COLUMN:BINS for a number. May be repeated.", show_default="group"),
    ] = None,
    features: Annotated[
        list[str] | None, Option(help="Columns to learn each request's curve from: numbers, categories or text.")
    ] = None,
    knob: Annotated[str | None, Option(help="The knob to fit, if the log has several.")] = None,
) -> None:
    """Fit value and cost per tier for each group of requests, or learn them from requests' features."""
    from tidewise.allocate.curves import fit_curves
    from tidewise.curves.learning import learn
    from tidewise.data.inputs.decisions import read_decisions
    from tidewise.lab.fitting import check_out, plan_log_beside, write_curves
    from tidewise.lab.report import Grid, figure_text

    for output in (out, plan_log_beside(out)):
        keep_inputs(output, decisions, outcomes)
    if by and features:
        raise InputError("give --by or --features, not both; a group's column can be one of the features")
    check_out(out)
    read = read_decisions(decisions, outcomes, by or (), knob, names(features))
    fit = fit_curves(read.evidence)
    learned = learn(read.evidence, read.features) if features else None
    log = write_curves(read, fit, learned, out)
    for note in read.notes:
        notes.print(printable(note))
    if not read.evidence.paired and fit.samples.min() < FEW_SAMPLES:
        thin = printable(read.tiers[fit.samples.argmin()])
        notes.print(f"Tier {thin} has few samples, so its value is uncertain. Log for longer, or explore more.")
    what = f"{len(read.features):,} requests" if features else f"{len(read.groups):,} group(s)"
    say(f"Fitted {what} to {len(read.evidence.tiers):,} rows. Over all of them:")
    columns = zip(read.tiers, fit.overall_values, 1.96 * fit.errors, fit.overall_costs, fit.samples, strict=True)
    rows = [(tier, *map(figure_text, figures), f"{samples:,.0f}") for tier, *figures, samples in columns]
    show(Grid(("Tier", "Value", "Give or take (95%)", "Cost", "Effective samples"), rows))
    if learned:
        say(str(learned))
    say(f"Curves for the agent: {out}")
    say(f"Log for tidewise plan: {log}")
