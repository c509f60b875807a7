"""A party of a horizontal federation. In each round it learns one pass, and adopts the mean of all parties' changes."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint, Position
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Spec
from tidewise.data.stream.log import Log
from tidewise.features import index
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.table import Table
from tidewise.train.export.bundle import bundle_with
from tidewise.train.export.output import writing
from tidewise.train.federation.agreement import shared_places, with_common_scales, without_statistics
from tidewise.train.federation.common import check, telling
from tidewise.train.federation.link import Link, Note
from tidewise.train.federation.secure import Contributor, PartyLeftError
from tidewise.train.job import Job, afresh
from tidewise.train.learner import Batch
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.loading.stepping import fields_of, row_gradients
from tidewise.train.loop.precision import with_precision
from tidewise.train.recipes import learner_of, settings_for
from tidewise.train.settings import settings_of
from tidewise.train.specs.describing import targets_text
from tidewise.train.specs.labels import OneClassError
from tidewise.train.specs.targets import NO_WEIGHT

BINS, LOGIT_RANGE = 512, 8.0  # of the validation scores
COUNTED_ROWS = 8192  # at a time
CHANGE_BITS = 32  # after the point; a weight's change is small


def take_part(link: Link, offer: Note, data: Path, out: Path, say: Callable[[str], None]) -> Bundle:
    """The other side of `coordinator.coordinate`."""
    options = {name: offer[name] for name in ("label", "positive", "holdout", "settings")}
    job = Job(offer["model"], data, out, **options, target="classes", weight=NO_WEIGHT)
    with telling(link, own_data=True):
        check(job)
        if offer["propose"]:
            link.send({"spec": _proposal(job, offer["spec"]).model_dump()})
        spec = Spec.model_validate(link.receive()[0]["spec"])
        contributor, log = Contributor(link), Log(data, [*spec.columns, *job.hints()], partly=True)
        say(f"Fingerprint of the {contributor.parties} parties' keys: {contributor.fingerprint}")
        say(targets_text(spec))
        spec = spec if offer["spec"] else with_common_scales(spec, log, contributor)
        rows, keys, counts = _census(job, spec, log)
        total = int(contributor.sum(np.array([rows]), visible=True)[0])
        settings = settings_for(job.model, total // contributor.parties, job.settings).model_dump()
        checkpoint = Checkpoint(model=job.model, settings=settings, spec=spec, holdout=job.holdout)
        party = Party(with_precision(job, checkpoint, say), log, keys, *shared_places(link, contributor, keys, counts))
        say(f"{party.shared_keys:,} of this party's {len(keys):,} keys are learned together, and the rest by it alone")
        with writing(out, spec):
            rounds, kept = _rounds(link, contributor, party, rows / total, say)
            say(f"The model is that of round {kept} of {rounds}")
            bundle = bundle_with(out, checkpoint, *party.exported(), rows_learned=kept * total)
            bundle.publish(out)
    return bundle


def _rounds(
    link: Link, contributor: Contributor, party: "Party", share: float, say: Callable[[str], None]
) -> tuple[int, int]:
    """Returns their number, and the best one. `share` is this party's of all rows."""
    rounds, kept, verdict = 0, 0, {"more": True}
    try:
        while verdict["more"]:
            before = party.shared()
            loss = party.learn(rounds)
            party.adopt(before + contributor.sum(share * (party.shared() - before), bits=CHANGE_BITS))
            contributor.sum(np.append(loss, party.judge()), visible=True)
            rounds, verdict = rounds + 1, link.receive()[0]
            if verdict["keep"]:
                kept = rounds
                party.keep()
    except PartyLeftError as error:
        if not kept:
            raise
        say(f"Training ends here: {error}")
    return rounds, kept


def _proposal(job: Job, given: Note | None) -> Spec:
    """The coordinator's spec, completed for the model; or else the names and kinds of this party's columns."""
    with TemporaryDirectory() as scratch:
        if given:
            job = replace(job, spec=Path(scratch, "spec.json"))
            Path(scratch, "spec.json").write_text(Spec.model_validate(given).text(), encoding="utf-8")
        spec = afresh(job, Log(job.data, job.hints(), partly=True)).checkpoint.spec
    return spec if given else without_statistics(spec)


def _census(job: Job, spec: Spec, log: Log) -> tuple[int, Array, Array]:
    """The rows to learn, their keys, and how many rows have each."""
    counts, rows, positives = Table(1, "sgd", 1.0, scale=0), 0, 0.0
    for batch, *_ in BatchLoader(spec, COUNTED_ROWS, 0, job.holdout, Group()).steps(log, Position()):
        owners = np.arange(batch.tokens.rows).repeat(np.diff(batch.tokens.starts))
        once = np.unique(owners << 32 | batch.places) & index.ROW_MASK
        counts.push(batch.keys, -np.bincount(once, minlength=len(batch.keys))[:, None])
        rows, positives = rows + batch.tokens.rows, positives + batch.labels.sum()
    if not 0 < positives < rows:
        raise OneClassError(f"the label has one class in {job.data}; training needs rows of two")
    keys = counts.ids()
    return rows, keys, counts.peek(keys)[:, 0]


class Party:
    """It streams its log again in each round. Its rows learn by Adagrad, as a table's do.

    Its table begins with the `shared` rows. Those of its other keys follow, and never leave this process.
    """

    def __init__(self, checkpoint: Checkpoint, log: Log, keys: Array, shared: int, places: Array) -> None:
        self._spec, self._settings, self._log = checkpoint.spec, settings_of(checkpoint.settings), log
        self._loader = BatchLoader(self._spec, self._settings.batch, self._settings.seed, checkpoint.holdout, Group())
        self._held = self._loader.validation(log, False)
        self._learner = learner_of(checkpoint.model, self._spec, self._settings, 1)
        state = self._learner.state()
        self._names = sorted(name for name in state if name.startswith("network.") and state[name].dtype.kind == "f")
        self._keys, self._slots, self._shared, own = keys, index.index_of(keys), shared, places < 0
        self._places, self.shared_keys = np.where(own, shared + own.cumsum() - 1, places), int((~own).sum())
        self._rows = Table(**self._settings.table()).pull(np.arange(shared + own.sum()))
        self._squares = np.zeros_like(self._rows)

    def shared(self) -> Array:
        """What all parties learn together, as one vector: the shared rows, and the network's weights."""
        state = self._learner.state()
        return np.concatenate([self._rows[: self._shared].ravel(), *(state[name].ravel() for name in self._names)])

    def adopt(self, vector: Array) -> None:
        """The optimizers' state stays each party's own."""
        state = dict(self._learner.state())
        arrays = [self._rows[: self._shared], *(state[name] for name in self._names)]
        rows, *weights = _shaped_like(arrays, vector.astype(np.float32))
        self._rows[: self._shared] = rows
        self._learner.restore(state | dict(zip(self._names, weights, strict=True)))

    def learn(self, epoch: int) -> float:
        """One pass. Returns its summed loss."""
        settings, total = self._settings, 0.0
        for batch, *_ in self._loader.steps(self._log, Position(epoch=epoch)):
            fields, found = self._fields(batch)
            loss, gradient = self._learner.step(fields, batch, Group())
            known, total = found[found >= 0], total + loss
            slopes = row_gradients(batch, gradient)[found >= 0] + settings.l2 * self._rows[known]
            self._squares[known] += slopes**2
            self._rows[known] -= settings.lr * slopes / (np.sqrt(self._squares[known]) + settings.damping)
        return total

    def judge(self) -> Array:
        """Of the held-out rows: the summed loss, then the counts of their scores by label and bin."""
        sums = np.zeros(1 + 2 * BINS)
        for batch in filter(lambda each: len(each.labels), self._held):
            fields = self._fields(batch)[0]
            chances = self._learner.scores(fields).clip(1e-6, 1 - 1e-6)
            bins = ((np.log(chances / (1 - chances)) / LOGIT_RANGE + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
            sums[0] += self._learner.loss(fields, batch)
            sums[1:] += np.bincount(bins + BINS * batch.labels.astype(int), minlength=2 * BINS)
        return sums

    def keep(self) -> None:
        self._kept = self._rows[self._places], {name: each.copy() for name, each in self._learner.state().items()}

    def exported(self) -> tuple[bytes, Array, Array]:
        """The graph, keys and rows that were last kept."""
        rows, state = self._kept
        self._learner.restore(state)
        return self._learner.graph(), self._keys, rows

    def _fields(self, batch: Batch) -> tuple[Array, Array]:
        """Also returns the place of each of the batch's keys, or -1."""
        found = index.find(self._slots, batch.keys)
        found = np.where(found >= 0, self._places[found], -1)
        return fields_of(batch._replace(places=found[batch.places]), self._rows, self._spec.fields), found


def _shaped_like(arrays: list[Array], vector: Array) -> Iterable[Array]:
    parts = np.split(vector, np.cumsum([each.size for each in arrays])[:-1])
    return (part.reshape(each.shape) for part, each in zip(parts, arrays, strict=True))
