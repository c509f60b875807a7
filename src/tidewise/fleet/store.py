"""The jobs, in an SQLite file that commands and the scheduler share."""

import json
import shutil
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tidewise._errors import InputError
from tidewise.contracts.job import Record, Request
from tidewise.control.fleet.lifecycle import ended

FILE, VERSION = "fleet.db", 1
MAX_OPEN, KEPT = 10_000, 10_000  # jobs that have not ended, and those that have
SCHEMA = f"""
    begin immediate;
    create table if not exists jobs (
        id integer primary key autoincrement,
        request text not null,
        record text not null,
        environment text,  -- null once it has ended, since it may hold secrets
        cancel integer not null default 0
    );
    create index if not exists open_jobs on jobs (cancel, id) where environment is not null;
    create table if not exists notes (name text primary key, note text not null);
    pragma user_version = {VERSION};
    commit;
"""


class Stored(NamedTuple):
    id: int
    request: Request
    record: Record


class JobStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not (folder / FILE).exists():
                (folder / FILE).touch(0o600)
            self._connection = sqlite3.connect(folder / FILE, timeout=60, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot keep the fleet's jobs in {folder}: {error}") from error
        with self._transaction() as connection:
            connection.execute("pragma secure_delete = on")
            if (version := connection.execute("pragma user_version").fetchone()[0]) > VERSION:
                raise InputError(f"a later release of Tidewise wrote {folder / FILE}; upgrade to open it")
            if not version:
                connection.executescript(SCHEMA)

    def close(self) -> None:
        self._connection.close()

    def add(self, request: Request, record: Record, environment: Mapping[str, str]) -> int:
        row = json.dumps(request.model_dump()), record.model_dump_json(), json.dumps(dict(environment))
        if self.open_count() >= MAX_OPEN:
            raise InputError(f"{MAX_OPEN:,} jobs are waiting or running, which is the limit")
        with self._transaction() as connection:
            added = connection.execute("insert into jobs (request, record, environment) values (?, ?, ?)", row)
            return added.lastrowid or 0

    def job(self, number: int) -> Stored:
        if not (found := self._jobs("id = ?", min(max(number, 0), 2**62))):
            raise InputError(f"there is no job {number}; `tidewise fleet status` lists them")
        return found[0]

    def open_jobs(self, after: int = 0) -> list[Stored]:
        return self._jobs("id > ? and environment is not null order by id", after)

    def open_count(self) -> int:
        return int(self._rows("select count(*) from jobs where environment is not null")[0][0])

    def ended_jobs(self, most: int) -> list[Stored]:
        return self._jobs("environment is null order by id desc limit ?", most)

    def environment(self, number: int) -> dict[str, str]:
        return dict(json.loads(self._rows("select environment from jobs where id = ?", number)[0][0]))

    def cancel(self, number: int) -> None:
        self._rows("update jobs set cancel = 1 where id = ?", number)

    def cancels(self) -> list[int]:
        return [number for (number,) in self._rows("select id from jobs where environment is not null and cancel = 1")]

    def save(self, jobs: Iterable[tuple[int, Record]]) -> None:
        """All or none, and on disk when it returns."""
        rows = [(record.model_dump_json(), ended(record.state), number) for number, record in jobs]
        with self._transaction() as connection:
            connection.executemany(
                "update jobs set record = ?, environment = iif(?, null, environment) where id = ?", rows
            )

    def prune(self) -> None:
        old = self._rows("select id from jobs where environment is null order by id desc limit -1 offset ?", KEPT)
        for (number,) in old:
            shutil.rmtree(self.log(number, 1).parent, ignore_errors=True)
        with self._transaction() as connection:
            connection.executemany("delete from jobs where id = ?", old)

    def note(self, name: str) -> str | None:
        return next((note for (note,) in self._rows("select note from notes where name = ?", name)), None)

    def keep_note(self, name: str, note: str) -> None:
        self._rows("replace into notes values (?, ?)", name, note)

    def log(self, number: int, attempt: int) -> Path:
        return self.folder / "logs" / str(number) / f"{attempt}.log"

    def _jobs(self, condition: str, value: int) -> list[Stored]:
        rows = self._rows(f"select id, request, record from jobs where {condition}", value)
        # By way of `json`, which keeps an argument that is not valid UTF-8.
        return [Stored(n, Request.model_validate(json.loads(a)), Record.model_validate_json(b)) for n, a, b in rows]

    def _rows(self, query: str, *values: Any) -> list[Any]:
        with self._transaction() as connection:
            return connection.execute(query, values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise OSError(f"{self.folder / FILE} failed ({error}); check it and its disk") from error
