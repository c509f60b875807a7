import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tidewise.contracts.arrays import read_arrays
from tidewise.train import Embedding, Table
from tidewise.train.embedding import table as module

EDGES = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1]


def ones(count, dim=1):
    return np.ones((count, dim), np.float32)


def test_it_needs_neither_torch_nor_ray():
    code = "import sys; from tidewise.train import Table; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize("threads", [1, 3])
def test_new_ids_keep_arriving_and_never_collide(threads):
    table, random = Table(2, "sgd", 1.0, scale=0, threads=threads), np.random.default_rng(0)
    ids = random.permutation(np.unique([*EDGES, *np.arange(50_000) << 32, *random.integers(-(2**63), 2**63, 150_000)]))
    values = np.arange(2 * len(ids), dtype=np.float32).reshape(-1, 2)
    for day in np.array_split(np.arange(len(ids)), 7):
        table.push(ids[day], -values[day])
    assert len(table) == len(ids) and (table.pull(ids) == values).all() and set(table.ids()) == set(ids)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.sampled_from([*EDGES, *range(40)]), max_size=6)), max_size=40))
def test_a_full_table_drops_the_longest_unused_and_keeps_the_rest_intact(calls):
    table, sums, used = Table(1, "sgd", 1.0, scale=0, max_bytes=500), {}, {}
    for now, (pulling, ids) in enumerate(calls):
        if pulling:
            assert table.pull(ids).ravel().tolist() == [sums.get(each, 0) for each in ids]
        table.push(ids, -ones(len(ids)))
        for each in ids:
            sums[each], used[each] = sums.get(each, 0) + 1, now
        kept = set(table.ids().tolist())
        assert set(ids) <= kept and len(table) == len(kept) and table.nbytes <= 500
        assert all(used[gone] <= min(map(used.get, kept)) for gone in set(sums) - kept)
        sums = {each: sums[each] for each in kept}
        assert table.peek(list(sums)).ravel().tolist() == list(sums.values())


def test_a_first_row_depends_only_on_the_id_and_the_seed():
    ids, other = np.arange(2000) * 7919, Table(8)
    other.pull(ids[::-3])
    rows = Table(8).pull(ids)
    assert (rows == other.pull(ids)).all() and not (rows == Table(8, seed=1).pull(ids)).all(1).any()
    assert abs(rows).max() <= 0.01 and rows.std() == pytest.approx(0.01 / 3**0.5, rel=0.03)


@pytest.mark.parametrize(
    ("name", "peer"), [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad), ("adam", torch.optim.Adam)]
)
def test_optimizers_match_pytorch_with_duplicates_summed(name, peer):
    table, random, ids = Table(5, name, 0.05, l2=0.1), np.random.default_rng(0), np.array([[0, 1, 2], [1, 1, 3]])
    weights = torch.tensor(table.pull(np.arange(4)), requires_grad=True)
    optimizer = peer([weights], lr=0.05, weight_decay=0.1)
    for step in range(20):
        grads = random.normal(size=(2, 3, 5)).astype(np.float32)
        table.pull(ids if step % 2 else ids[::-1])
        table.push(ids, grads)
        optimizer.zero_grad()
        weights[ids].backward(torch.from_numpy(grads))
        optimizer.step()
    np.testing.assert_allclose(table.pull(np.arange(4)), weights.detach(), atol=2e-5)


def test_ftrl_follows_its_paper():
    table, weight, z, n = Table(1, "ftrl", 0.5, l1=0.6, l2=0.1, scale=0), 0.0, 0.0, 0.0
    seen = []
    for slope in (0.5, 0.5, -2.0, 1.0, 0.2):
        table.push([9], [[slope]])
        z, n = z + slope - ((n + slope**2) ** 0.5 - n**0.5) / 0.5 * weight, n + slope**2
        weight = 0 if abs(z) <= 0.6 else -(z - np.sign(z) * 0.6) / ((1 + n**0.5) / 0.5 + 0.1)
        assert table.pull([9]).item() == pytest.approx(weight, abs=1e-6)
        seen.append(weight)
    assert 0 in seen and any(seen)


def test_a_rare_id_is_not_admitted():
    table = Table(1, "sgd", 1.0, scale=0, admit_after=3)
    for step in range(3):
        assert len(table) == 0 and not table.pull([5]).any()
        table.push([5, 5, 100 + step], -ones(3))
    assert table.ids().tolist() == [5] and table.pull([5]).item() == 2


def test_half_rows_add_up_steps_under_their_precision(tmp_path):
    table, ids = Table(8, "sgd", 1.0, scale=0, half=True), np.arange(100)
    table.push(ids, -ones(100, 8))
    for _ in range(500):
        table.push(ids, -1e-4 * ones(100, 8))
    assert table.pull(ids).mean() == pytest.approx(1.05, abs=0.002)
    table.push([0, 1], [[1e9] * 8, [1 - 1e-3] * 8])
    table.save(tmp_path / "t")
    assert (read_arrays(tmp_path / "t")["rows"] == table.pull(ids)).all() and table.pull([0]).min() == -65504


def test_memory_stays_near_the_rows_and_their_state():
    table = Table(16)
    for day in range(1, 60):
        table.pull(np.arange(day * 3000))
        assert table.nbytes < 1.25 * 128 * len(table)


def test_a_saved_table_goes_on_alike_on_three_shards_and_keeps_its_ages(tmp_path):
    from safetensors.numpy import load_file

    table, ids = Table(3, "adam"), np.arange(300)
    for part in np.split(ids, 3):
        table.push(part, ones(100, 3))
    table.save(tmp_path / "t")
    assert load_file(tmp_path / "t")["keys"].tolist() == ids.tolist()
    table.push(ids, -ones(300, 3))
    shards = [Table(3, "adam") for _ in range(3)]
    for place, shard in enumerate(shards):
        shard.load(tmp_path / "t", place, 3)
        shard.push(own := shard.ids(), -ones(len(own), 3))
        assert (shard.pull(own) == table.pull(own)).all()
    assert sum(map(len, shards)) == 300
    small = Table(3, "adam", max_bytes=20_000)
    small.load(tmp_path / "t")
    small.pull(np.arange(1000, 1050))
    assert set(range(100, 300)) < set(small.ids()) and not set(range(100)) <= set(small.ids())
    with pytest.raises(ValueError, match="another dim or optimizer"):
        Table(3).load(tmp_path / "t")


def test_the_clock_never_overflows(monkeypatch):
    monkeypatch.setattr(module, "MAX_CLOCK", 64)
    table = Table(1, max_bytes=1000)
    for step in range(300):
        table.pull([step, -1])
    assert table._clock <= 64 and {-1, 299, 298} <= set(table.ids()) and 200 not in table.ids()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: table.pull([1.5]), "expected integers"),
        (lambda table: table.push([1, 2], ones(2, 3)), r"expected \(2, 2\)"),
        (lambda table: table.push([1, 2], [[1, 1], [np.nan, 0]]), "NaN or infinite"),
        (lambda table: table.pull(np.arange(1000)), "raise max_bytes"),
        (lambda _: Table(0), "dim is 0"),
        (lambda _: Table(2, "rmsprop"), "expected one of sgd"),
        (lambda _: Table(2, lr=float("nan")), "lr is nan"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(call, message):
    table = Table(2, max_bytes=2000)
    before = table.pull([1])
    with pytest.raises(ValueError, match=message):
        call(table)
    assert len(table) == 1 and (table.pull([1]) == before).all()


def test_the_module_learns_as_pytorchs_own_does():
    table, ids = Table(4, "sgd", 0.1), torch.tensor([[0, 1], [1, 2]])
    ours, theirs = Embedding(table), torch.nn.Embedding.from_pretrained(torch.tensor(table.pull([0, 1, 2])), False)
    for embedding in (ours, theirs):
        (embedding(ids).sum(1) - embedding(ids[0]) - 1).square().sum().backward()
    ours.step()
    torch.testing.assert_close(ours(torch.arange(3)), theirs.weight - 0.1 * theirs.weight.grad)
    assert not ours.eval()(torch.tensor([77])).any() and len(table) == 3
