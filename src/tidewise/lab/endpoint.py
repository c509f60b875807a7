"""An HTTP service as a function that `profile` can call."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import SplitResult, urlencode, urlunsplit

from tidewise._errors import InputError

MAX_REPLY_BYTES, MAX_DEPTH = 2**26, 8


@dataclass
class Endpoint:
    """Requests go one at a time over one connection, and follow no redirect."""

    url: SplitResult
    post: bool
    result: str | None
    timeout_s: float
    headers: Mapping[str, str] = field(repr=False)

    def __post_init__(self) -> None:
        connect = HTTPSConnection if self.url.scheme == "https" else HTTPConnection
        self._connection = connect(self.url.hostname or "", self.url.port, timeout=self.timeout_s)

    def close(self) -> None:
        self._connection.close()

    def __call__(self, request: Mapping[str, Any], /, **setting: Any) -> Any:
        fields, query, body = {**request, **setting}, self.url.query, None
        if self.post:
            body = json.dumps(fields).encode()
        else:
            query = "&".join(filter(None, (query, urlencode(fields))))
        headers = {"Content-Type": "application/json"} if self.post else {}
        try:
            target = urlunsplit(("", "", self.url.path or "/", query, ""))
            self._connection.request("POST" if self.post else "GET", target, body, {**headers, **self.headers})
            reply = self._connection.getresponse()
            if len(data := reply.read(MAX_REPLY_BYTES + 1)) > MAX_REPLY_BYTES:
                raise HTTPException(f"the reply is past the limit of {MAX_REPLY_BYTES:,} bytes")
        except (OSError, HTTPException):
            self.close()
            raise
        if not 200 <= reply.status < 300:
            raise HTTPException(f"status {reply.status}")
        try:
            document = json.loads(data)
        except (ValueError, RecursionError):
            return data.decode(errors="replace")
        return _at(document, self.result) if self.result else _main_part(document, fields)


def _at(document: Any, path: str) -> Any:
    for step in path.split("."):
        try:
            document = document[int(step) if isinstance(document, list) else step]
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"the reply has no {step!r}, of --result {path}") from error
    return document


def _main_part(document: Any, sent: Collection[str]) -> Any:
    """Its longest list; or else all but the fields that it was sent, which a service may echo."""
    if not isinstance(document, dict):
        return document
    level, lists = [document], []
    for _ in range(MAX_DEPTH):
        parts = [part for each in level for name, part in each.items() if name not in sent]
        lists += [part for part in parts if isinstance(part, list)]
        level = [part for part in parts if isinstance(part, dict)]
    rest = {name: part for name, part in document.items() if name not in sent}
    return max(lists, key=len) if lists else next(iter(rest.values())) if len(rest) == 1 else rest
