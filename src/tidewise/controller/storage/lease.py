"""Only one controller leads. With PostgreSQL the others stand by; with SQLite a second is a mistake."""

import sqlite3
from contextlib import suppress

from sqlalchemy import Connection, func, select, text
from sqlalchemy.exc import SQLAlchemyError

from tidewise._errors import InputError
from tidewise.controller.storage.store import StorageError, Store

KEY = int.from_bytes(b"tidewise")
SILENCE_S = 5  # the server ends the session of a leader that has hung or been cut off, and so frees its lock


class FileLease:
    """SQLite's own lock on an empty file, which works on every system and ends with the process."""

    def __init__(self, store: Store) -> None:
        try:
            self._lock = sqlite3.connect(store.folder / "controller.lock", timeout=1, check_same_thread=False)
            self._lock.execute("pragma journal_mode = off")
            self._lock.execute("begin exclusive")
        except sqlite3.Error as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise StorageError(error) from error
            raise InputError(f"another controller is using {store.folder}; a standby needs --database") from error

    def hold(self) -> bool:
        return True

    def release(self) -> None:
        self._lock.close()


class DatabaseLease:
    """An advisory lock, held by a session of its own."""

    def __init__(self, store: Store) -> None:
        self._engine, self._held = store.engine, False
        self._session: Connection | None = None

    def hold(self) -> bool:
        """Take the lease, or confirm it. The leader must call this more often than `SILENCE_S`."""
        try:
            if self._session is None:
                self._session = self._engine.connect().execution_options(isolation_level="AUTOCOMMIT")
                self._session.execute(text(f"set idle_session_timeout = '{SILENCE_S}s'"))
            self._held = bool(self._session.scalar(select(1 if self._held else func.pg_try_advisory_lock(KEY))))
        except SQLAlchemyError as error:
            self.release()
            raise StorageError(error) from error
        return self._held

    def release(self) -> None:
        session, self._session, self._held = self._session, None, False
        if session is not None:
            with suppress(SQLAlchemyError):
                session.invalidate()  # back in the pool, it would keep the lock
                session.close()
