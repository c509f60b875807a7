"""Simulated logs for the training benchmarks, with effects planted in them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

# About the sizes of an ad log's columns, from a banner's position to a device's address.
SIZES = (4, 5, 7, 8, 9, 26, 36, 60, 68, 172, 435, 559, 2600, 4700, 7700, 8200, 8500, 100_000, 1_000_000, 5_000_000)
PLAIN = csv.WriteOptions(quoting_style="none", quoting_header="none")


def names(random, count):
    """Eight hex digits each."""
    digits = np.frombuffer(b"0123456789abcdef", np.uint8)[random.integers(16, size=(count, 8))]
    digits[:, 0] = ord("a") + digits[:, 0] % 4  # so that none reads as a number
    return pa.array(digits.view("S8").ravel()).cast(pa.string())


def zipf(random, size, count):
    return (size ** random.random(count)).astype(np.int64) - 1


def clicks(rows):
    """`click` and 20 columns of IDs. Each ID has an effect, and so do three pairs of columns."""
    random, columns, logits, factors = np.random.default_rng(0), {}, np.full(rows, -1.8), []
    for place, size in enumerate(SIZES):
        codes = zipf(random, size + 1, rows)
        columns[f"c{place}"] = names(random, size).take(codes)
        logits += random.normal(0, 0.25, size)[codes]
        if 6 <= place < 12:
            factors.append(random.normal(0, 0.5, (size, 2))[codes])
    logits += sum((left * right).sum(1) for left, right in zip(factors[:3], factors[3:], strict=True))
    return pa.table({"click": (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int8), **columns})


def views(rows, users=200_000, items=100_000):
    """A user with up to 40 items seen before, and an item with up to 8 tags. A fifth of the lists are empty."""
    random = np.random.default_rng(0)
    item_names, tag_names = names(random, items), names(random, 20_000)

    def lists(count, longest, vocabulary):
        lengths = random.integers(1, longest + 1, count) * (random.random(count) > 0.2)
        members = vocabulary.take(zipf(random, len(vocabulary) + 1, lengths.sum()))
        return pc.binary_join(pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), members), "|")

    user = random.integers(users, size=rows)
    item = (zipf(random, items // 50, rows) * 50 + user % 50) % items
    columns = {"user": names(random, users).take(user), "user_history": lists(users, 40, item_names).take(user)}
    return pa.table({**columns, "item": item_names.take(item), "item_tags": lists(items, 8, tag_names).take(item)})


def write_csv(table, path):
    csv.write_csv(table, path, PLAIN)
    return path


def write_vw(table, path):
    """Vowpal Wabbit's own format, with one namespace for each column."""
    parts = [pc.if_else(pc.equal(table["click"], 1), "1", "-1")]
    for letter, name in zip("abcdefghijklmnopqrst", table.column_names[1:], strict=True):
        parts += [f"|{letter}", table[name]]
    lines = pa.table({"line": pc.binary_join_element_wise(*parts, " ")})
    csv.write_csv(lines, path, csv.WriteOptions(include_header=False, quoting_style="none"))
    return path
