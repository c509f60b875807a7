"""What both kinds of federation share."""

from collections.abc import Iterator
from contextlib import contextmanager

from tidewise._errors import InputError
from tidewise.contracts.spec import Spec
from tidewise.train.dispatch import check_settings
from tidewise.train.federation.link import Link
from tidewise.train.job import Job

MODELS = ("lr", "fm", "deepfm", "dcn")
MOST_PASSES, UNJUDGED_PASSES, PATIENCE = 50, 10, 4


def check(job: Job) -> None:
    """A guest checks the host's choice too, since a model's name could otherwise name code to run."""
    if job.model not in MODELS:
        raise InputError(f"the model is {job.model!r}; federation trains {', '.join(MODELS)}")
    check_settings(job.model, *job.settings)
    job.check()
    if job.spec and Spec.load(job.spec).version > 1:
        raise InputError(f"{job.spec} has other targets; federation learns one label of two classes, with no weights")


@contextmanager
def telling(*links: Link, own_data: bool) -> Iterator[None]:
    """Let the others know of a refusal. One about a party's `own_data` may quote a cell, so its words stay here."""
    try:
        yield
    except InputError as error:
        for link in links:
            link.refuse("it cannot use its data or its folder" if own_data else str(error))
        raise
