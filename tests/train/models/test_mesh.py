import json
import sys

import numpy as np
import pytest

from tests.train.logs import clicks, predicted, write
from tests.train.runners.test_processes import isolated
from tidewise.contracts.checkpoint import Checkpoint, checkpoints
from tidewise.contracts.spec import Feature, Spec
from tidewise.data.stream.blocks import RequestBlock
from tidewise.data.stream.parsing import Parser
from tidewise.features.transform import Transform
from tidewise.lab.servers import free_port


def test_a_history_keeps_its_newest_members_in_order_under_the_items_keys():
    features = Feature(name="item", kind="id"), Feature(name="past", kind="history", fields=3, like="item")
    spec = Spec(features=features)
    rows = [{"item": "d", "past": "a|b|c|d"}, {"item": "b", "past": ["d"]}, {"item": "c"}]
    tokens = Transform(spec)(Parser(spec, labelled=False)(RequestBlock.of(rows), np.arange(3)))
    d, b, c = tokens.keys[tokens.starts[:-1]]
    assert tokens.keys.tolist() == [d, b, c, d, b, d, c] and tokens.fields.tolist() == [0, 3, 2, 1, 0, 1, 0]


def test_the_transformer_learns_which_of_a_history_came_last(tidewise, tmp_path):
    random = np.random.default_rng(0)
    histories = random.integers(4, size=(2500, 3))
    rows = [
        {"click": int(item == past[-1]), "item": f"i{item}", "history": "|".join(f"i{each}" for each in past)}
        for item, past in zip(random.integers(4, size=2500), histories, strict=True)
    ]
    flags = "--epochs", 2, "--set", "width=16", "--set", "layers=1", "--threads", 1, "--json"
    flags += "--set", "bf16=false"
    _, text, _ = tidewise("train", "transformer", write(tmp_path / "log.csv", rows), "--out", tmp_path / "m", *flags)
    assert json.loads(text)["auc"] > 0.98


def test_a_checkpoint_moves_onto_a_mesh_and_off_it_as_if_nothing_happened(tidewise, tmp_path):
    data = write(tmp_path / "log.csv", clicks(150))
    command = "train", "transformer", data, "--set", "width=16", "--set", "batch=33", "--threads", 1, "--resume"
    command += "--set", "bf16=false"  # a mesh sums in another order, which bf16 would round differently
    tidewise(*command, "--out", tmp_path / "one", "--epochs", 3)
    tidewise(*command, "--out", tmp_path / "moved", "--epochs", 1)
    start = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 4, "--master-port", free_port()
    isolated(*start, "-m", "tidewise", *command, "--out", tmp_path / "moved", "--epochs", 2, "--mesh", "1x2x2")
    assert tidewise(*command, "--out", tmp_path / "moved", "--epochs", 3)[0] == 0
    one, moved = (Checkpoint.load(checkpoints(tmp_path / name)[-1]).course for name in ("one", "moved"))
    assert moved.epochs == 3 and moved.reducing_s > 0
    np.testing.assert_allclose(one.validation_loss, moved.validation_loss, atol=1e-4)
    np.testing.assert_allclose(*(predicted(tidewise, tmp_path / name, data) for name in ("one", "moved")), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ("--mesh 1x3x1", "3-way tensor parallelism cannot share 4 heads"),
        ("--mesh 1x1x4", "--set layers=4"),
        ("--mesh 2x2x2 --workers 4", "has 8 workers"),
        ("--mesh 2x2", "such as 2x2x2"),
        ("--set heads=5", "do not divide a width of 64"),
    ],
)
def test_a_mesh_that_does_not_divide_the_model_is_refused_before_any_work(tidewise, tmp_path, flags, why):
    status, _, error = tidewise(
        "train", "transformer", tmp_path / "unread.csv", "--out", tmp_path / "m", *flags.split()
    )
    assert status == 2 and why in error and not (tmp_path / "m").exists()
