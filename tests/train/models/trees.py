import lightgbm
import numpy as np

from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.data.stream.log import Log
from tidewise.train.distributed.group import Group
from tidewise.train.job import Job, Start
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.models.trees import boosting
from tidewise.train.models.trees.columns import Columns, Piece


def boosted_scores(out, data, learned="train.csv"):
    """By LightGBM itself, from the checkpoint, on columns that are worked out again and not read from the bundle."""
    folder = checkpoints(out)[-1]
    checkpoint = Checkpoint.load(folder)
    job = Job("gbdt", data.with_name(learned), out, holdout=checkpoint.holdout)
    columns = Columns(checkpoint.spec, boosting._read(job, Start(checkpoint, None), Group())[0], Group())
    loader = BatchLoader(checkpoint.spec, 10_000, 0, 0, Group())
    (block,) = Log(data, loader.columns).blocks()
    matrix = columns.matrix(list(map(Piece.of, loader.batches(block, np.arange(len(block))))), learned=False)
    trees = Bundle.load(out).rows_learned * checkpoint.course.epochs // checkpoint.course.rows
    return lightgbm.Booster(model_file=folder / boosting.TREES).predict(matrix, num_iteration=trees, num_threads=1)
