"""Reaching the controller, for agents and for the fleet: where it is, the token for it, and the connection."""

import os
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from pydantic import TypeAdapter, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.policy import MAX_LABELS, Labels

CONTROLLER_VARIABLE = "TIDEWISE_CONTROLLER"
TIMEOUT_S = 2.0
MAX_REPLY = 2**22


class ControllerClient:
    """Posts JSON over one kept connection. It is for one thread at a time."""

    def __init__(self, urls: str) -> None:
        self._urls = controller_urls(urls)
        self._connection: tuple[int, HTTPConnection] | None = None  # with the process that owns it

    def post(self, path: str, body: bytes) -> bytes:
        """To the controller that answered last, and failing that to each of its standbys."""
        for _ in self._urls[1:]:
            try:
                return self._post(path, body)
            except (OSError, HTTPException):
                self._urls.append(self._urls.pop(0))
        return self._post(path, body)

    def _post(self, path: str, body: bytes) -> bytes:
        url, kept, self._connection = self._urls[0], self._connection, None
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        connection = kept[1] if kept and kept[0] == os.getpid() else kind(url.netloc, timeout=TIMEOUT_S)
        try:
            headers = {"authorization": f"Bearer {token()}", "content-type": "application/json"}
            connection.request("POST", url.path.rstrip("/") + path, body, headers)
            response = connection.getresponse()
            reply = response.read(MAX_REPLY)
            if response.status not in (200, 204):
                raise OSError(f"it answered {response.status}: {reply[:300].decode(errors='replace')!r}")
        except BaseException:
            connection.close()
            raise
        self._connection = os.getpid(), connection
        return reply


def controller_urls(text: str) -> list[SplitResult]:
    """One URL, or a leader's and its standbys' with commas between."""
    try:
        urls = [urlsplit(each.strip()) for each in text.split(",")]
        if all(url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username for url in urls):
            return urls
    except (ValueError, AttributeError):
        pass
    raise InputError("controller is not a URL; expected one such as http://127.0.0.1:8700, or several with commas")


def token() -> str:
    """A file is read each time, so that its token can be rotated under a running service."""
    secret = os.environ.get("TIDEWISE_TOKEN", "")
    if file := os.environ.get("TIDEWISE_TOKEN_FILE"):
        try:
            secret = Path(file).read_text("utf-8-sig", "replace")
        except OSError as error:
            raise InputError(f"cannot read TIDEWISE_TOKEN_FILE, {file}: {error.strerror}") from error
    secret = secret.strip()
    if not (secret.isascii() and secret.isprintable()):
        raise InputError("the token travels in a header, so it must be one line of printable ASCII")
    return secret


def labels() -> dict[str, str]:
    text = os.environ.get("TIDEWISE_LABELS", "")
    pairs = (each.partition("=") for each in text.split(",") if each.strip())
    try:
        return TypeAdapter(Labels).validate_python({key.strip(): value.strip() for key, _, value in pairs})
    except ValidationError as error:
        expected = f"up to {MAX_LABELS} pairs such as zone=a,pool=blue"
        raise InputError(f"TIDEWISE_LABELS is {text!r}; expected {expected}") from error
