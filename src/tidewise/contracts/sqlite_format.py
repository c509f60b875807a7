"""A stored format that is a SQLite file. Its header says which format that is, and which version."""

import sqlite3
from pathlib import Path
from typing import NamedTuple

from tidewise._errors import InputError


class SqliteFormat(NamedTuple):
    application: bytes  # four letters
    version: int
    tables: tuple[str, ...]

    def create(self, store: sqlite3.Connection) -> None:
        store.execute(f"pragma application_id = {int.from_bytes(self.application)}")
        store.execute(f"pragma user_version = {self.version}")
        for statement in self.tables:
            store.execute(statement)

    def is_that_of(self, store: sqlite3.Connection, file: Path | None, error: type[InputError] = InputError) -> bool:
        """Raises `error` if it is, but in another version."""
        if store.execute("pragma application_id").fetchone()[0] != int.from_bytes(self.application):
            return False
        if (version := store.execute("pragma user_version").fetchone()[0]) != self.version:
            raise error(f"{file} has format version {version}; upgrade Tidewise to open it")
        return True
