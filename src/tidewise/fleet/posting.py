"""Sending bulletins to the controller named in TIDEWISE_CONTROLLER, without ever holding up the sender."""

import os
from collections.abc import Callable
from http.client import HTTPException
from threading import Lock, Thread
from typing import Self

from tidewise.contracts.bulletin import BULLETIN_PATH, Bulletin
from tidewise.contracts.client import CONTROLLER_VARIABLE, ControllerClient


class Poster:
    def __init__(self, client: ControllerClient, note: Callable[[str], None]) -> None:
        self._client, self._note = client, note
        self._sending, self._failing = Lock(), False

    @classmethod
    def from_environment(cls, note: Callable[[str], None]) -> Self | None:
        urls = os.environ.get(CONTROLLER_VARIABLE)
        return cls(ControllerClient(urls), note) if urls else None

    def post(self, bulletin: Bulletin) -> None:
        """Dropped if the last one is still on its way."""
        if not self._sending.locked():
            Thread(target=self.send, args=(bulletin,), daemon=True).start()

    def send(self, bulletin: Bulletin) -> None:
        with self._sending:
            try:
                self._client.post(BULLETIN_PATH, bulletin.model_dump_json().encode())
                self._failing = False
            except (OSError, HTTPException, ValueError) as error:
                if not self._failing:
                    self._note(f"The panel will not show this until the controller can be reached: {error}")
                self._failing = True
