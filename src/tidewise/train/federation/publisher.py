"""The half of a split model that has no labels. It turns its columns into a few numbers, and gets their gradients."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from tidewise._errors import InputError
from tidewise.contracts.checkpoint import Checkpoint, Course
from tidewise.contracts.model import PUBLISHER, Bundle
from tidewise.contracts.spec import Spec
from tidewise.features import index
from tidewise.tables.log import Log
from tidewise.train.dense import Dense
from tidewise.train.federation.common import telling
from tidewise.train.federation.link import Link, Note
from tidewise.train.federation.rows import CUT, PARTNER_COLUMNS, Side, ids_of, own_features
from tidewise.train.group import Group
from tidewise.train.inference import column_named
from tidewise.train.job import Job
from tidewise.train.models import Batch, Settings, settings_of
from tidewise.train.networks import perceptron
from tidewise.train.passes import bundle_with, writing
from tidewise.train.stepping import fields_of, row_gradients
from tidewise.train.table import Table

LEAST_DIM = 16


class Bottom(nn.Module):
    """Sums of the embeddings' first numbers, which make it a linear model at first, and a perceptron."""

    def __init__(self, fields: int, dim: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.deep = perceptron(fields * dim, hidden, CUT)

    def forward(self, fields: Tensor) -> tuple[Tensor]:
        return (fields.sum(1)[:, :CUT] + self.deep(fields.flatten(1)),)


class Lower(Dense):
    """A batch's labels are the gradients of its outputs."""

    def build(self, model: str, spec: Spec, settings: Settings) -> nn.Module:
        return Bottom(spec.fields, settings.dim, settings.hidden)

    def objective(self, fields: Tensor, labels: Tensor, batch: Batch) -> Tensor:
        return torch.sum(self.network(fields)[0] * labels)

    def served(self) -> nn.Module:
        return self.network


def publish(link: Link, offer: Note, data: Path, out: Path, column: str | None, given: Path | None) -> Bundle:
    """`column` holds its IDs, unless it is named as the advertiser's is. `given` is a spec."""
    with telling(link, own_data=True):
        Job("lr", data, out).check()
        column = column or offer["id"]
        blocks = list(filter(None, Log(data, [column.strip().casefold()], partly=True).blocks()))
        if not blocks:
            raise InputError(f"{data} has no rows")
        column = column_named(blocks[0], column, (), "--id")
        if not (features := Spec.load(given).features if given else own_features(blocks[0], column, None)):
            raise InputError(f"{data} has no column to learn from, besides {column!r}")
        ids, spec = ids_of(blocks, column), Spec(features=features)
        for row in np.flatnonzero(index.distinct(ids)[1] != np.arange(len(ids)))[:1]:
            block = blocks[(ends := np.cumsum([len(each) for each in blocks])).searchsorted(row, "right")]
            place = block.place(row - ends[ends <= row].max(initial=0))
            raise InputError(f"{place}: this {column} has a row already, and a publisher has one for each")
        settings = settings_of({**offer["settings"], "dim": max(offer["settings"]["dim"], LEAST_DIM), "bf16": False})
        side = Side(blocks, spec, Table(**settings.table()), Lower(PUBLISHER, spec, settings, 1))
        del blocks
    order = np.argsort(ids)  # so that the order of its file is not given away
    note, arrays = link.ask({}, ids=ids[order])
    with writing(out, spec, given):
        while note["do"] != "finish":
            if note["do"] == "keep":
                side.keep()
            else:
                batch, learning = side.batch(order[arrays["rows"]]), note["do"] == "learn"
                fields = fields_of(batch, (side.table.pull if learning else side.table.peek)(batch.keys), spec.fields)
                link.send({}, vectors=side.learner.scores(fields))
                if learning:
                    slopes = link.receive()[1]["slopes"]
                    gradient = side.learner.step(fields, batch._replace(labels=slopes), Group())[1]
                    side.table.push(batch.keys, row_gradients(batch, gradient))
            note, arrays = link.receive()
        keys, rows, graph = side.kept()
        checkpoint = Checkpoint(model=PUBLISHER, settings={}, spec=spec, course=Course(rows=note["rows"]))
        bundle = bundle_with(out, checkpoint, graph, keys, rows, joined_by=column, partner_columns=PARTNER_COLUMNS)
        bundle.publish(out)
    link.send({})
    return bundle
