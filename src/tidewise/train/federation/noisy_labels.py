"""Labels under differential privacy: one for each ID, flipped at random (randomised response; Warner, 1965).

Noise that was drawn afresh in each run would average out. So an ID's noisy label is stored, and every later run gives
that one again, even if the true label has changed: a new one would show the change.
"""

import math
import os
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.sqlite_format import SqliteFormat
from tidewise.contracts.target import Label

LEAST_EPSILON, MOST_EPSILON = 0.1, 4.0  # at 4, one label in 56 is flipped
TABLES = (
    "create table labels (id integer primary key, label integer not null)",
    "create table drawn (label text not null, epsilon real not null)",
)
FORMAT = SqliteFormat(b"TWnl", 1, TABLES)


def flip_chance(epsilon: float) -> float:
    if not LEAST_EPSILON <= epsilon <= MOST_EPSILON:
        raise InputError(
            f"--epsilon is {epsilon}; expected {LEAST_EPSILON:g} to {MOST_EPSILON:g}, since less leaves nothing to "
            "learn, and more hides next to nothing"
        )
    return 1 / (1 + math.exp(epsilon))


def beside(data: Path) -> Path:
    """Where a log's noisy labels are stored by default. Readers of a folder pass over a name with a leading dot."""
    data = data.resolve()
    return data.with_name(f".{data.name}.noisy-labels")


@dataclass(frozen=True)
class NoisyLabels:
    file: Path
    epsilon: float

    def __post_init__(self) -> None:
        flip_chance(self.epsilon)

    def of(self, ids: Array, labels: Array, label: Label, drawing: bool = True) -> tuple[Array, int]:
        """For the rows' different IDs, in rising order; and how many were not stored yet. They are now.

        Without `drawing`, all must have been stored.
        """
        lacking = InputError(
            f"{self.file} lacks noisy labels that the publisher may have had, and new ones would spend epsilon again;"
            " put the file back, or name it with --noisy-labels"
        )
        if not (drawing or self.file.exists()):
            raise lacking
        with suppress(OSError):  # it exists, or SQLite will say what is wrong
            self.file.touch(0o600, exist_ok=False)
        order = np.argsort(_uniform(len(ids)))
        different, firsts = np.unique(ids[order], return_index=True)  # one row of each ID, at random
        fresh = labels[order[firsts]].astype(bool) ^ (_uniform(len(different)) < flip_chance(self.epsilon))
        try:
            with closing(sqlite3.connect(self.file, timeout=600, isolation_level=None)) as store:
                store.execute("begin immediate")
                self._prepare(store, f"{label.column.strip().casefold()} = {label.positive}")
                pairs = zip(different.tolist(), fresh.tolist(), strict=True)
                drawn = store.executemany("insert or ignore into labels values (?, ?)", pairs).rowcount
                if drawn and not drawing:
                    raise lacking
                stored = np.fromiter(store.execute("select id, label from labels order by id"), (np.int64, 2))
                store.execute("commit")
        except sqlite3.Error as error:
            raise InputError(
                f"cannot keep the noisy labels in {self.file}: {error}; name another file with --noisy-labels"
            ) from error
        return stored[stored[:, 0].searchsorted(different), 1].astype(np.uint8), drawn

    def _prepare(self, store: sqlite3.Connection, label: str) -> None:
        if not store.execute("select 1 from sqlite_master").fetchone():
            FORMAT.create(store)
            store.execute("insert into drawn values (?, ?)", (label, self.epsilon))
        if not FORMAT.is_that_of(store, self.file):
            raise sqlite3.DatabaseError("it holds other data")
        if (before := store.execute("select label, epsilon from drawn").fetchone()) != (label, self.epsilon):
            raise InputError(
                f"{self.file} holds noisy labels of {before[0]} at --epsilon {before[1]:g}, and this run is of {label} "
                f"at {self.epsilon:g}. To draw new ones, name another file with --noisy-labels; for a publisher who "
                "gets both, the two epsilons add up"
            )


def _uniform(count: int) -> Array:
    """From the system's generator: the publisher must not be able to repeat it, whatever the seed."""
    return np.frombuffer(os.urandom(8 * count), np.uint64) / 2.0**64
