"""What a spec's model learns and scores, in words."""

from collections.abc import Iterator

from tidewise.contracts.spec import Spec
from tidewise.contracts.target import Label
from tidewise.train.specs.targets import DOUBTFUL_WEIGHTS, WEIGHTS

KINDS = {
    "classes": "has two classes",
    "number": "is a number",
    "amount": "is an amount from 0 up",
    "rate": "is a rate from 0 to 1",
    "rank": "is a grade",
}


def targets_text(spec: Spec) -> str:
    """Each label's kind, and how the rows count."""
    query = "qid" if spec.query in spec.sources("sparse") else spec.query
    kinds = "; ".join(f"{each.column} {KINDS[each.kind]}" for each in spec.labels)
    sentences = [f"Target: {kinds}{f', and rows are ranked within each {query}' if query else ''}."] if kinds else []
    sentences += [f"Rows are weighted by {spec.weight.column}."] if spec.weight else []
    return " ".join([*sentences, *_unused_weights(spec)])


def scores_text(spec: Spec) -> str:
    """What a score stands for."""
    return " ".join(meaning(each, "item" in spec.towers) for each in spec.labels)


def meaning(label: Label, towers: bool = False) -> str:
    if label.kind == "rank":
        return "A score only orders a query's rows, with the best highest."
    if label.kind != "classes":
        return f"A score is the expected {label.column}."
    fact = f"{label.column} is {label.positive!r}"
    use = f"the rows learned are those where {fact}" if towers else f"a score is the chance that {fact}"
    text = f"Positive class: {use}, and not {label.negative!r}."
    if label.given:
        text += f" It can be so only after {label.given}."
    if label.negative_rate < 1:
        text += f" That is its chance among all rows, of whose negatives the log kept {100 * label.negative_rate:.4g}%."
    return text


def _unused_weights(spec: Spec) -> Iterator[str]:
    for column in spec.columns:
        if column in (*WEIGHTS, *DOUBTFUL_WEIGHTS):
            yield f"{column} is a feature, and does not weigh the rows."
