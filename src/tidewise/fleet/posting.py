"""Sending bulletins to the controller named in TIDEWISE_CONTROLLER, without ever holding up the sender."""

import os
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from threading import Thread
from typing import Self
from urllib.parse import SplitResult

from tidewise.agent import environment
from tidewise.contracts.bulletin import BULLETIN_PATH, Bulletin

CONTROLLER_VARIABLE = "TIDEWISE_CONTROLLER"
TIMEOUT_S = 2.0


class Poster:
    def __init__(self, urls: list[SplitResult], note: Callable[[str], None]) -> None:
        self._urls, self._note = urls, note
        self._thread: Thread | None = None
        self._failing = False

    @classmethod
    def from_environment(cls, note: Callable[[str], None]) -> Self | None:
        text = os.environ.get(CONTROLLER_VARIABLE)
        return cls(environment.controller_urls(text), note) if text else None

    def post(self, bulletin: Bulletin) -> None:
        """Dropped if the last one is still on its way."""
        if not (self._thread and self._thread.is_alive()):
            self._thread = Thread(target=self.send, args=(bulletin,), daemon=True)
            self._thread.start()

    def send(self, bulletin: Bulletin) -> None:
        url = self._urls[0]
        try:
            kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
            with closing(kind(url.netloc, timeout=TIMEOUT_S)) as connection:
                headers = {"authorization": f"Bearer {environment.token()}", "content-type": "application/json"}
                connection.request(
                    "POST", url.path.rstrip("/") + BULLETIN_PATH, bulletin.model_dump_json().encode(), headers
                )
                if (status := connection.getresponse().status) != 204:
                    raise OSError(f"it answered {status}")
            self._failing = False
        except (OSError, HTTPException, ValueError) as error:
            self._urls.append(self._urls.pop(0))  # the next may be the one that leads
            if not self._failing:
                self._note(f"The panel will not show this until the controller can be reached: {error}")
            self._failing = True
