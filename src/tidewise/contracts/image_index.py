"""A folder's descriptors, saved in one SQLite file. Each write is a transaction, so an interruption loses only itself.

A descriptor is filed under its picture's SHA-256 and its model, so a renamed picture keeps it and a changed one cannot.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.sqlite_format import SqliteFormat

TABLES = (
    "create table files (name blob primary key, stamp text not null, sha256 text not null) without rowid",
    "create table models (model text primary key, turn integer not null)",
    "create table descriptors (model text, sha256 text, descriptor blob not null, primary key (model, sha256))",
)
FORMAT = SqliteFormat(b"TWii", 1, TABLES)
FLOATS = np.dtype("<f4")
KEPT_MODELS = 2  # so that trying another model does not cost the first one's descriptors
WAIT_S = 60  # for another process's transaction


class IndexFileError(InputError):
    """The index cannot be read or written."""


class Entry(NamedTuple):
    stamp: str
    """The file's size and times when it had this digest. Empty if they would not show a change."""
    sha256: str


class ImageIndex:
    """For one thread; processes may share the file. A name is a path within the folder, as the system's bytes.
    With no `file`, nothing outlasts `close`."""

    def __init__(self, file: Path | None, model: str, dim: int) -> None:
        self.file, self._model, self._dim = file, model, dim
        with self._explaining():
            if file:
                file.parent.mkdir(parents=True, exist_ok=True)
            self._store = sqlite3.connect(file.absolute() if file else "", WAIT_S, isolation_level=None)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._store.close()

    def entries(self, names: Iterable[bytes]) -> dict[bytes, Entry]:
        with self._transaction():
            rows = (self._store.execute("select * from files where name = ?", (name,)).fetchone() for name in names)
            return {name: Entry(stamp, sha256) for name, stamp, sha256 in filter(None, rows)}

    def descriptors(self, digests: Iterable[str]) -> dict[str, Array]:
        query = "select sha256, descriptor from descriptors where model = ? and sha256 = ? and length(descriptor) = ?"
        with self._transaction():
            keys = ((self._model, sha256, self._dim * FLOATS.itemsize) for sha256 in digests)
            rows = (self._store.execute(query, key).fetchone() for key in keys)
            return {sha256: np.frombuffer(stored, FLOATS) for sha256, stored in filter(None, rows)}

    def add(self, entries: Mapping[bytes, Entry], descriptors: Mapping[str, Array]) -> None:
        if not entries and not descriptors:
            return
        with self._transaction("immediate"):
            files = ((name, *entry) for name, entry in entries.items())
            self._store.executemany("insert or replace into files values (?, ?, ?)", files)
            if descriptors:
                self._put_model_first()
            rows = ((self._model, sha256, each.astype(FLOATS).tobytes()) for sha256, each in descriptors.items())
            self._store.executemany("insert or replace into descriptors values (?, ?, ?)", rows)

    def absent(self, present: set[bytes]) -> list[bytes]:
        with self._transaction():
            return [name for (name,) in self._store.execute("select name from files") if name not in present]

    def prune(self, names: Iterable[bytes]) -> None:
        """Forget these files, the descriptors that no file has, and those of old models."""
        with self._transaction("immediate"):
            self._store.executemany("delete from files where name = ?", ((name,) for name in names))
            self._store.execute(
                "delete from models where model not in (select model from models order by turn desc limit ?)",
                (KEPT_MODELS,),
            )
            self._store.execute(
                "delete from descriptors "
                "where sha256 not in (select sha256 from files) or model not in (select model from models)"
            )

    def _put_model_first(self) -> None:
        self._store.execute(
            "insert or replace into models select ?, coalesce(max(turn), 0) + 1 from models", (self._model,)
        )

    def _prepare(self) -> None:
        with self._transaction():
            empty = self._is_empty()
        with self._transaction("immediate" if empty else ""):
            if self._is_empty():  # still, now that no other process can write
                FORMAT.create(self._store)
            if not FORMAT.is_that_of(self._store, self.file, IndexFileError):
                raise IndexFileError(f"{self.file} is not an image index; name another file with --index")

    def _is_empty(self) -> bool:
        # SQLite itself takes a file of one byte for an empty one.
        if self.file and self.file.stat().st_size == 1:
            return False
        return not self._store.execute("select 1 from sqlite_master").fetchone()

    @contextmanager
    def _transaction(self, kind: str = "") -> Iterator[None]:
        with self._explaining(), self._store:
            self._store.execute(f"begin {kind}")
            yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            damaged = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_CORRUPT
            remedy = "delete it, and it is made again" if damaged else "name another file with --index"
            cause = getattr(error, "strerror", None) or error
            raise IndexFileError(f"cannot use the index {self.file}: {cause}; {remedy}") from error
