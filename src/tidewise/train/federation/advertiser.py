"""The half of a split model that has the labels: a ranker, with the publisher's numbers as more features.

Each of those has a fixed row with a single 1, so it enters the ranker as it is. A row whose ID the publisher lacks
has them empty, and is learned too.
"""

from dataclasses import replace

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.spec import Feature, Spec
from tidewise.features import index
from tidewise.features.transform import Transform
from tidewise.tables.blocks import Block, RequestBlock
from tidewise.tables.log import BLOCK_ROWS, Log
from tidewise.tables.parsing import Parser
from tidewise.train.federation.common import MOST_PASSES, PATIENCE, UNJUDGED_PASSES, check, telling
from tidewise.train.federation.link import Link, Meeting
from tidewise.train.federation.rows import CUT, PARTNER_COLUMNS, Side, ids_of, own_features
from tidewise.train.fitting import Outcome
from tidewise.train.group import Group
from tidewise.train.inference import LABELS, OneClassError, column_named, infer_label
from tidewise.train.job import LEAST_BATCH, LEAST_STEPS, Job, Start
from tidewise.train.models import RANKER, learner_of, recipe_of, settings_of
from tidewise.train.passes import Passes, bundle_with, writing
from tidewise.train.precision import with_precision
from tidewise.train.quality import Quality, ranking_quality
from tidewise.train.specs import with_intercept
from tidewise.train.stepping import fields_of, row_gradients
from tidewise.train.table import Table, pieces

JUDGED_ROWS = 8192  # at a time


def advertise(job: Job, column: str, meeting: Meeting, launcher: Group) -> Outcome:
    """All that can be wrong with its own data shows before it listens."""
    check(job)
    blocks = list(filter(None, Log(job.data, [column.strip().casefold(), *job.hints()], partly=True).blocks()))
    if not blocks:
        raise InputError(f"{job.data} has no rows")
    column = column_named(blocks[0], column, (), "--id")
    ids, spec = ids_of(blocks, column), _spec(job, blocks, column)
    small = {"batch": max(len(ids) // LEAST_STEPS, LEAST_BATCH)} if len(ids) < BLOCK_ROWS else {}
    own, theirs = (
        {**each.defaults, **(each.when_small if small else {}), **small} for each in (recipe_of(job.model), RANKER)
    )
    given = settings_of(own | dict(job.settings)).model_dump()
    checkpoint = Checkpoint(model=job.model, settings=given, spec=spec, holdout=job.holdout)
    checkpoint = with_precision(job, checkpoint, launcher.note)
    settings = settings_of(checkpoint.settings)
    for block in blocks:
        block.source.optional = set(PARTNER_COLUMNS)
    side = Side(blocks, spec, Table(**settings.table()), learner_of(job.model, spec, settings, 1))
    del blocks
    held = index.shard_of(ids, 2**20) < job.holdout * 2**20  # by ID, so that no publisher's row is on both sides
    if not 0 < side.labels[~held].sum() < (~held).sum():
        raise OneClassError(f"the label has one class in the rows of {job.data} to learn; training needs two")
    with meeting.hosting(1, launcher.note) as (link,), telling(link, own_data=False):
        offered = settings_of(theirs).model_dump() if job.model == "lr" else checkpoint.settings
        known = link.ask({"kind": "vertical", "id": column, "settings": offered})[1]["ids"]
        matches = index.find(index.index_of(known), ids)
        if not (common := int((matches >= 0).sum())):
            raise InputError("the parties have no IDs in common; check that both spell them alike, and --id")
        launcher.note(f"{common:,} of {len(ids):,} rows have an ID that the publisher knows")
        with writing(job.out, spec, job.spec):
            outcome = _train(job, checkpoint, Upper(side, link, matches, checkpoint), held, launcher)
            bundle = outcome.bundle.model_copy(update={"joined_by": column, "partner_columns": PARTNER_COLUMNS})
            link.ask({"do": "finish", "rows": bundle.rows_learned})
            bundle.publish(job.out)
    outcome.quality.figures["common_rows"] = common
    return replace(outcome, bundle=bundle)


class Upper:
    def __init__(self, side: Side, link: Link, matches: Array, checkpoint: Checkpoint) -> None:
        self.side, self.link, self._matches, self._spec = side, link, matches, checkpoint.spec
        self._fields = self._spec.fields - CUT + np.arange(CUT)
        self._places = np.arange(CUT) % side.table.dim
        matched = (matches >= 0).repeat(np.diff(side.tokens.starts))
        side.tokens.weights[matched & (side.tokens.fields >= self._fields[0])] = 0  # they are not empty after all

    def run(self, rows: Array, learning: bool) -> tuple[float, Array]:
        """The summed loss and, unless `learning`, the scores."""
        side, matches, batch = self.side, self._matches[rows], self.side.batch(rows)
        self.link.send({"do": "learn" if learning else "judge"}, rows=matches[matches >= 0])
        fields = fields_of(batch, (side.table.pull if learning else side.table.peek)(batch.keys), self._spec.fields)
        vectors, cells = (
            self.link.receive()[1]["vectors"],
            (np.flatnonzero(matches >= 0)[:, None], self._fields, self._places),
        )
        fields[cells] = np.arcsinh(vectors)  # as the transform scales a number
        if not learning:
            return side.learner.loss(fields, batch), side.learner.scores(fields)
        loss, gradient = side.learner.step(fields, batch, Group())
        self.link.send({}, slopes=gradient[cells] / np.hypot(1, vectors))
        side.table.push(batch.keys, row_gradients(batch, gradient))
        return loss, fields[:0]

    def fixed_rows(self) -> tuple[Array, Array]:
        probe = Parser(self._spec, labelled=False)(RequestBlock.of([dict.fromkeys(PARTNER_COLUMNS, "1")]), np.arange(1))
        return Transform(self._spec)(probe).keys[-CUT:], np.eye(self.side.table.dim, dtype=np.float32)[self._places]


def _train(job: Job, checkpoint: Checkpoint, upper: Upper, held: Array, launcher: Group) -> Outcome:
    settings, passes = settings_of(checkpoint.settings), Passes(job, Start(checkpoint, None), launcher)
    learned, judged, quality, rows_learned = np.flatnonzero(~held), np.flatnonzero(held), Quality(), 0
    while passes.wants_more(MOST_PASSES if len(judged) else UNJUDGED_PASSES, PATIENCE):
        order = np.random.default_rng([settings.seed, passes.course.epochs]).permutation(learned)
        loss = sum(upper.run(order[piece], learning=True)[0] for piece in pieces(len(order), settings.batch))
        results = [upper.run(judged[piece], learning=False) for piece in pieces(len(judged), JUDGED_ROWS)]
        passes.count(len(order), loss / len(order), sum(each for each, _ in results) / len(judged) if results else None)
        passes.report()
        if passes.best == passes.course.epochs:
            upper.link.send({"do": "keep"})
            upper.side.keep()
            rows_learned = passes.course.rows
            if results:
                quality = ranking_quality(upper.side.labels[judged], np.concatenate([each for _, each in results]))
    *table, graph = upper.side.kept()
    keys, rows = (np.concatenate(parts) for parts in zip(table, upper.fixed_rows(), strict=True))
    bundle = bundle_with(job.out, checkpoint, graph, keys, rows, rows_learned=rows_learned)
    return Outcome(passes.checkpoint(), bundle, len(keys), len(judged), quality)


def _spec(job: Job, blocks: list[Block], column: str) -> Spec:
    """The publisher's numbers come last."""
    for name in set(PARTNER_COLUMNS) & set(blocks[0].source.places):
        raise InputError(f"{job.data} has a column {name!r}, which is the name of one of the publisher's; rename it")
    if job.spec:
        given = Spec.load(job.spec)
        if given.label is None:
            raise InputError(f"{job.spec} has no label, and the advertiser needs one")
        label, own = given.label, tuple(each for each in given.features if each.source not in PARTNER_COLUMNS)
    else:
        label = infer_label(blocks, column_named(blocks[0], job.label, LABELS, "--label"), job.positive)
        own = own_features(blocks[0], column, label)
    theirs = tuple(Feature(name=name, kind="number") for name in PARTNER_COLUMNS)
    features = with_intercept(Spec(features=(*own, *theirs)), False).features
    return Spec(label=label, features=(*(each for each in features if each not in theirs), *theirs))
