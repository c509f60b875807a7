"""Parties with the same columns and different rows. Each round, each learns one pass, and the changes are averaged."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint, Position
from tidewise.contracts.model import Bundle
from tidewise.contracts.spec import Spec
from tidewise.features import index
from tidewise.tables.log import Log
from tidewise.train.federation.common import MOST_PASSES, PATIENCE, UNJUDGED_PASSES, check, telling
from tidewise.train.federation.link import Link, Meeting, Note
from tidewise.train.federation.secure import Averager, Contributor
from tidewise.train.fitting import Outcome
from tidewise.train.group import Group
from tidewise.train.inference import OneClassError
from tidewise.train.job import Job, Start, afresh
from tidewise.train.loader import BatchLoader
from tidewise.train.models import Batch, learner_of, settings_of
from tidewise.train.passes import Passes, bundle_with, writing
from tidewise.train.precision import with_precision
from tidewise.train.quality import Quality, ranking_quality
from tidewise.train.stepping import fields_of, row_gradients
from tidewise.train.table import Table

LEAST_ROWS = 5  # a party names no key that fewer of its rows have
MAX_NUMBERS = 50_000_000  # in the shared table
BINS, LOGIT_RANGE = 512, 8.0  # of the validation scores
GAIN = 4.0  # on the validation sums, which are small beside the steps that they are rounded to
FIXED = ("optimizer", "l1", "admit_after", "max_bytes", "half")


class Shared:
    """The model that all parties learn: a row for each agreed key, and the network's weights."""

    def __init__(self, checkpoint: Checkpoint, keys: Array) -> None:
        self.checkpoint, self.keys, self.settings = checkpoint, keys, settings_of(checkpoint.settings)
        self.learner = learner_of(checkpoint.model, checkpoint.spec, self.settings, 1)
        self.rows = Table(**self.settings.table()).pull(keys)
        state = self.learner.state()
        self._names = sorted(name for name in state if name.startswith("network.") and state[name].dtype.kind == "f")

    def arrays(self) -> list[Array]:
        state = self.learner.state()
        return [self.rows.flatten(), *(state[name].flatten() for name in self._names)]

    def adopt(self, arrays: Iterable[Array]) -> None:
        """The optimizers' state stays each party's own."""
        (rows, *weights), state = arrays, dict(self.learner.state())
        self.rows[...] = rows.reshape(self.rows.shape)
        state |= {n: w.reshape(state[n].shape).astype(np.float32) for n, w in zip(self._names, weights, strict=True)}
        self.learner.restore(state)

    def publish(self, out: Path, rows_learned: int) -> Bundle:
        bundle = bundle_with(
            out, self.checkpoint, self.learner.graph(), self.keys, self.rows, rows_learned=rows_learned
        )
        bundle.publish(out)
        return bundle


def coordinate(job: Job, parties: int, meeting: Meeting, launcher: Group) -> Outcome:
    """It has no data. A round also judges the model that it began with, so there is one more than there are passes."""
    check(job)
    for name in set(FIXED) & set(job.settings):
        raise InputError(f"--set {name} is not for horizontal federation")
    spec = Spec.load(job.spec) if job.spec else None
    with meeting.hosting(parties, launcher.note) as links, telling(*links, own_data=False):
        shared, rows = _agree(job, spec, links)
        with writing(job.out, shared.checkpoint.spec, job.spec):
            averager = Averager(zip(links, rows, strict=True), launcher.note)
            averager.tell({"do": "share"}, keys=shared.keys)
            passes, now = Passes(job, Start(shared.checkpoint, None), launcher), shared.arrays()
            (*changes, sums), count = averager.mean(now)
            best, histogram, rows_learned = now, np.zeros((2, BINS)), 0
            while passes.wants_more(MOST_PASSES if job.holdout else UNJUDGED_PASSES, PATIENCE):
                now = [(each + change).astype(np.float32) for each, change in zip(now, changes, strict=True)]
                learned, training_loss = count, float(sums[0]) / GAIN
                (*changes, sums), count = averager.mean(now)
                if count != learned:
                    passes.forget_best()  # other parties' rows now judge
                counts = (sums[2:] * count / GAIN).round().clip(0).reshape(2, BINS)
                passes.count(learned, training_loss, sums[1] / sums[2:].sum() if job.holdout and counts.any() else None)
                passes.report()
                if passes.best == passes.course.epochs:
                    best, histogram, rows_learned = now, counts * bool(job.holdout), passes.course.rows
            averager.tell({"do": "finish", "rows": rows_learned}, **{f"{n:04}": each for n, each in enumerate(best)})
            shared.adopt(best)
            bundle = shared.publish(job.out, rows_learned)
    quality = _quality(histogram) if histogram.any() else Quality()
    quality.figures["parties"] = len(averager.parties)
    return Outcome(passes.checkpoint(), bundle, len(shared.keys), int(histogram.sum()), quality)


def _agree(job: Job, spec: Spec | None, links: list[Link]) -> tuple[Shared, list[int]]:
    """The first party works out what was left open. Then all count their rows, and name their common keys."""
    offer = {"kind": "horizontal", "model": job.model, "holdout": job.holdout, "settings": dict(job.settings)}
    offer |= {"label": job.label, "positive": job.positive, "spec": spec and spec.model_dump()}
    replies = [links[0].ask(offer)]
    proposed = Checkpoint.model_validate(replies[0][0]["checkpoint"]).model_copy(update={"model": job.model})
    for link in links[1:]:
        link.send({**offer, "checkpoint": proposed.model_dump()})
    replies += [link.receive() for link in links[1:]]
    keys = np.unique(np.concatenate([arrays["keys"] for _, arrays in replies]))
    if len(keys) * proposed.settings["dim"] > MAX_NUMBERS:
        raise InputError(f"{len(keys):,} keys need more than {MAX_NUMBERS:,} numbers; lower dim, or use fewer features")
    return Shared(proposed, keys), [int(note["rows"]) for note, _ in replies]


def take_part(link: Link, offer: Note, data: Path, out: Path, say: Callable[[str], None]) -> Bundle:
    job = Job(
        offer["model"],
        data,
        out,
        offer["label"],
        offer["positive"],
        holdout=offer["holdout"],
        settings=offer["settings"],
    )
    with telling(link, own_data=True):
        check(job)
        checkpoint = Checkpoint.model_validate(offer["checkpoint"]) if "checkpoint" in offer else _proposal(job, offer)
        party = Party(job, with_precision(job, checkpoint.model_copy(update={"model": job.model}), say))
        rows, keys = party.census()
        with writing(out, checkpoint.spec):
            link.send({"rows": rows, "checkpoint": checkpoint.model_dump()}, keys=keys)
            party.join(link.receive()[1]["keys"])
            contributor = Contributor(party.update, rows)
            while (request := link.receive())[0]["do"] != "finish":
                link.send({}, **contributor.answer(request[1]["message"]))
            party.shared.adopt(each for _, each in sorted(request[1].items()))
            return party.shared.publish(out, request[0]["rows"])


def _proposal(job: Job, offer: Note) -> Checkpoint:
    with TemporaryDirectory() as scratch:
        if offer["spec"]:
            job = replace(job, spec=Path(scratch, "spec.json"))
            Path(scratch, "spec.json").write_text(Spec.model_validate(offer["spec"]).text(), encoding="utf-8")
        return afresh(job, Log(job.data, job.hints(), partly=True)).checkpoint


class Party:
    """It streams its file again in each round. Its rows learn by Adagrad, as a table's do."""

    def __init__(self, job: Job, checkpoint: Checkpoint) -> None:
        self._job, self._checkpoint, self._settings = job, checkpoint, settings_of(checkpoint.settings)
        self._loader = BatchLoader(checkpoint.spec, self._settings.batch, self._settings.seed, job.holdout, Group())
        self._log, self._round = Log(job.data, self._loader.columns), 0
        self._held = self._loader.validation(self._log, False)

    def census(self) -> tuple[int, Array]:
        """Its rows to learn, and the keys that enough of them have."""
        counts, rows, positives = Table(1, "sgd", 1.0, scale=0), 0, 0.0
        for batch, *_ in self._loader.steps(self._log, Position()):
            owners = np.arange(batch.tokens.rows).repeat(np.diff(batch.tokens.starts))
            once = np.unique(owners << 32 | batch.places) & index.ROW_MASK
            counts.push(batch.keys, -np.bincount(once, minlength=len(batch.keys))[:, None])
            rows, positives = rows + batch.tokens.rows, positives + batch.labels.sum()
        if not 0 < positives < rows:
            raise OneClassError(f"the label has one class in {self._job.data}; training needs rows of two")
        keys = counts.ids()
        return rows, np.sort(keys[counts.peek(keys)[:, 0] >= LEAST_ROWS])

    def join(self, keys: Array) -> None:
        self.shared, self._slots = Shared(self._checkpoint, keys), index.index_of(keys)
        self._squares = np.zeros_like(self.shared.rows)

    def update(self, given: list[Array]) -> list[Array]:
        """How one pass changes the model; then, for each row learned, the losses and the validation scores' counts."""
        self.shared.adopt(given)
        learner, sums, rows = self.shared.learner, np.zeros(2 + 2 * BINS), 0
        for batch in filter(lambda each: len(each.labels), self._held):
            fields = self._fields(batch)[0]
            chances = learner.scores(fields).clip(1e-6, 1 - 1e-6)
            bins = ((np.log(chances / (1 - chances)) / LOGIT_RANGE + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
            sums[1] += learner.loss(fields, batch)
            sums[2:] += np.bincount(bins + BINS * batch.labels.astype(int), minlength=2 * BINS)
        for batch, *_ in self._loader.steps(self._log, Position(epoch=self._round)):
            sums[0], rows = sums[0] + self._learn(batch), rows + len(batch.labels)
        self._round += 1
        return [*(now - before for now, before in zip(self.shared.arrays(), given, strict=True)), GAIN * sums / rows]

    def _learn(self, batch: Batch) -> float:
        settings, rows, (fields, found) = self._settings, self.shared.rows, self._fields(batch)
        loss, gradient = self.shared.learner.step(fields, batch, Group())
        known = found[found >= 0]
        slopes = row_gradients(batch, gradient)[found >= 0] + settings.l2 * rows[known]
        self._squares[known] += slopes**2
        rows[known] -= settings.lr * slopes / (np.sqrt(self._squares[known]) + settings.damping)
        return loss

    def _fields(self, batch: Batch) -> tuple[Array, Array]:
        found = index.find(self._slots, batch.keys)
        placed = batch._replace(places=found[batch.places])
        return fields_of(placed, self.shared.rows, self._checkpoint.spec.fields), found


def _quality(histogram: Array) -> Quality:
    chances = 1 / (1 + np.exp(LOGIT_RANGE * (1 - 2 * (np.arange(BINS) + 0.5) / BINS)))
    counts = histogram.astype(int).ravel()
    order = np.random.default_rng(0).permutation(counts.sum())  # or a bin's ties would be sorted by label
    return ranking_quality(np.repeat([0.0, 1.0], BINS).repeat(counts)[order], np.tile(chances, 2).repeat(counts)[order])
