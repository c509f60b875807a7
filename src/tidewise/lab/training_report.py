"""The report of a training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Label
from tidewise.lab.report import Grid, Points, Section, chart, figure_text, write_report
from tidewise.train.outcome import Outcome
from tidewise.train.recipes import MODELS, RANKER

MOST_DOTS = 50
NAMES = {
    "auc": "AUC",
    "log_loss": "Log loss",
    "calibration": "Predicted over observed positives",
    "int8_auc_loss": "AUC lost in int8",
    "recall_at_10": "Recall@10",
    "recall_at_50": "Recall@50",
    "items": "Items to choose from",
    "trees": "Trees",
    "accuracy": "Accuracy",
    "test_accuracy": "Accuracy on the test split",
    "link_auc": "AUC of held-out links",
    "parties": "Parties at the end",
    "common_rows": "Rows that the publisher knows",
    "nodes": "Nodes",
    "edges": "Edges",
    "validation_rows": "Validation rows",
    "rows": "Rows learned, over all passes",
    "epochs": "Passes",
    "ids": "IDs in the table",
    "rows_per_second": "Rows a second",
    "waiting_share": "Time waiting for data",
    "table_share": "Time in pulls and pushes",
    "all_reduce_share": "Time in all-reduce",
}


def figures(outcome: Outcome) -> dict[str, float]:
    course = outcome.checkpoint.course
    return outcome.quality.figures | {
        "validation_rows": outcome.held_rows,
        "rows": course.rows,
        "epochs": course.epochs,
        "ids": outcome.ids,
        "rows_per_second": course.rows / course.seconds,
        "waiting_share": course.waiting_s / course.seconds,
        "table_share": course.table_s / course.seconds,
        "all_reduce_share": course.reducing_s / course.seconds,
    }


def meaning(bundle: Bundle) -> str:
    """Which class is the positive one, if the model has one."""
    if label := bundle.spec.label:
        return label.meaning(towers="item" in bundle.spec.towers)
    if len(bundle.classes) == 2:
        return Label(column="the label", negative=bundle.classes[0], positive=bundle.classes[1]).meaning()
    return ""


def figure_grid(values: Mapping[str, float]) -> Grid:
    rows = [
        (title, f"{values[name]:.1%}" if name.endswith("share") else figure_text(values[name]))
        for name, title in NAMES.items()
        if values.get(name) or (name in values and not name.endswith("share"))
    ]
    return Grid(("Figure", "Value"), rows)


def write_training_report(path: Path, outcome: Outcome) -> None:
    course, curves, bundle = outcome.checkpoint.course, outcome.quality.curves, outcome.bundle
    losses: dict[str, Points] = {"Training": course.training_loss} if course.training_loss else {}
    dots = {"Validation": [(rows, loss, "") for rows, loss in course.validation_loss]} if outcome.held_rows else None
    if len(course.validation_loss) > MOST_DOTS:
        losses, dots = losses | {"Validation": course.validation_loss}, None
    sections = [Section("Result", meaning(bundle), grid=figure_grid(figures(outcome)))]
    if findings := outcome.checkpoint.findings:
        sections.insert(0, Section("Check the data", grid=Grid(("Finding",), [(each,) for each in findings])))
    if losses or dots:
        text = f"The exported model is the one after {bundle.rows_learned:,} rows."
        sections.append(Section("Loss", text, chart(losses, "Rows learned", "Loss", dots, include_x_axis=False)))
    if "roc" in curves:
        top = max(max(point) for point in curves["calibration"])
        roc: dict[str, Points] = {"Model": curves["roc"], "Chance": [(0, 0), (1, 1)]}
        calibration: dict[str, Points] = {"Model": curves["calibration"], "Ideal": [(0, 0), (top, top)]}
        sections += [
            Section("ROC", "", chart(roc, "False positives", "True positives", dashed="Chance")),
            Section(
                "Calibration",
                "The validation rows in ten equal groups, by score.",
                chart(calibration, "Predicted", "Observed", dashed="Ideal"),
            ),
        ]
    if "recall" in curves:
        text = "How often a row's item is among its user's nearest, of all the items in the validation rows."
        sections.append(Section("Recall", text, chart({"Model": curves["recall"]}, "Items retrieved", "Recall")))
    sections += [Section("Features", grid=_features(outcome.checkpoint)), Section("Settings", grid=_settings(outcome))]
    judged = f"Judged, as exported, on {outcome.held_rows:,} rows that it did not learn."
    write_report(path, f"Training {bundle.model}", judged if outcome.held_rows else "No rows were held out.", sections)


def _features(checkpoint: Checkpoint) -> Grid:
    rows = [
        (each.name, each.kind + (f", {each.tower} tower" if each.tower else "")) for each in checkpoint.spec.features
    ]
    return Grid(("Feature", "Kind"), rows)


def _settings(outcome: Outcome) -> Grid:
    settings: Mapping[str, Any] = outcome.checkpoint.settings
    takes = MODELS.get(outcome.checkpoint.model, RANKER).takes
    return Grid(("Setting", "Value"), [(name, str(settings[name])) for name in takes if settings.get(name) is not None])
