"""State that lives in memory, and is written down now and then so that a restart can go on from it."""

import logging
from collections.abc import Mapping
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from sqlalchemy import delete, insert, select

from tidewise.controller.storage import schema
from tidewise.controller.storage.store import Store, Write

State = TypeVar("State")

logger = logging.getLogger("tidewise.controller")


class Snapshots(Generic[State]):
    """Those of one kind, by name."""

    def __init__(self, store: Store, kind: str, form: type[State]) -> None:
        self._store, self._kind, self._form = store, kind, TypeAdapter(form)

    async def read(self) -> dict[str, State]:
        states = {}
        for row in await self._store.read(select(schema.snapshots).where(schema.snapshots.c.kind == self._kind)):
            try:
                states[row["name"]] = self._form.validate_json(row["state"])
            except ValidationError as error:  # one module's absurd sums must not keep the controller from starting
                logger.warning("Left out the saved %s of %r: %s", self._kind, row["name"], error.errors()[0]["msg"])
        return states

    def replacing(self, states: Mapping[str, State]) -> list[Write]:
        """The writes that put `states` in place of all that are stored."""
        rows = [
            {"kind": self._kind, "name": name, "state": self._form.dump_json(state).decode()}
            for name, state in states.items()
        ]
        clear = delete(schema.snapshots).where(schema.snapshots.c.kind == self._kind)
        return [clear, (insert(schema.snapshots), rows)] if rows else [clear]
