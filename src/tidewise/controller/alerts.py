"""Which alerts are firing, their record, and their delivery in the format of Alertmanager's webhook."""

import logging
import secrets
from collections import deque
from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

import httpx
from pydantic import BaseModel
from sqlalchemy import delete, select

from tidewise.controller import schema
from tidewise.controller.store import Store

KEPT = 1000
RETRY_S, LONGEST_RETRY_S = 1.0, 60.0

logger = logging.getLogger("tidewise.controller")


class Trouble(NamedTuple):
    name: str
    severity: Literal["warning", "critical"]
    summary: str
    module: str = ""
    cause: str = ""


class Alert(BaseModel):
    id: str
    name: str
    severity: Literal["warning", "critical"]
    summary: str
    module: str
    cause: str
    began: float
    ended: float | None = None


class Alerts:
    def __init__(self, store: Store, webhook: "Webhook | None") -> None:
        self._store, self._webhook = store, webhook
        self.firing: dict[tuple[str, str, str], Alert] = {}
        self.ended: deque[Alert] = deque(maxlen=KEPT)
        self._unsaved: deque[Alert] = deque(maxlen=KEPT)

    async def load(self) -> None:
        for row in await self._store.read(select(schema.alerts).order_by(schema.alerts.c.began)):
            alert = Alert.model_validate(row["alert"])
            if alert.ended is None:
                self.firing[_key(alert)] = alert
            else:
                self.ended.append(alert)

    def update(self, troubles: Iterable[Trouble], now_s: float) -> None:
        """`troubles` is all that is wrong now. What is new fires, and what is missing is resolved."""
        present = {_key(trouble): trouble for trouble in troubles}
        for key in self.firing.keys() - present.keys():
            self.ended.append(self.firing.pop(key).model_copy(update={"ended": now_s}))
            self._announce(self.ended[-1])
        for key in present.keys() - self.firing.keys():
            self.firing[key] = Alert(id=secrets.token_hex(8), began=now_s, **present[key]._asdict())
            self._announce(self.firing[key])

    def _announce(self, alert: Alert) -> None:
        logger.warning("%s %s: %r", "Resolved" if alert.ended else "Alert", alert.name, alert.summary)
        self._unsaved.append(alert)
        if self._webhook:
            self._webhook.unsent.append(alert)

    async def save(self) -> None:
        if count := len(self._unsaved):
            rows = {each.id: {"id": each.id, "began": each.began, "alert": dict(each)} for each in self._unsaved}
            began = schema.alerts.c.began
            oldest = select(began).order_by(began.desc()).offset(KEPT).limit(1).scalar_subquery()
            put = self._store.put(schema.alerts, list(rows.values()))
            await self._store.write(put, delete(schema.alerts).where(began < oldest))
            for _ in range(count):
                self._unsaved.popleft()


class Webhook:
    def __init__(self, client: httpx.AsyncClient, url: str, panel_url: str) -> None:
        self._client, self._url, self._panel_url = client, url, panel_url
        self.unsent: deque[Alert] = deque(maxlen=KEPT)
        self.trouble = ""
        self._retry_s, self._next_s = RETRY_S, 0.0

    async def deliver(self, now_s: float) -> None:
        """In order. As Alertmanager does, it tries again after a 5xx or 429, and gives up on any other refusal."""
        while self.unsent and not 0 < self._next_s - now_s <= LONGEST_RETRY_S:
            try:
                response = await self._client.post(self._url, json=self._payload(self.unsent[0]))
                again = response.status_code >= 500 or response.status_code == 429
                self.trouble = "" if response.is_success else f"it answered {response.status_code}"
            except httpx.HTTPError as error:
                again, self.trouble = True, f"it cannot be reached ({type(error).__name__})"
            if self.trouble:
                logger.warning("The webhook failed: %s", self.trouble)
            if again:
                self._next_s, self._retry_s = now_s + self._retry_s, min(2 * self._retry_s, LONGEST_RETRY_S)
            else:
                self.unsent.popleft()
                self._retry_s = RETRY_S

    def _payload(self, alert: Alert) -> dict[str, Any]:
        named = {"alertname": alert.name, "severity": alert.severity, "module": alert.module, "cause": alert.cause}
        labels, annotations = {key: value for key, value in named.items() if value}, {"summary": alert.summary}
        status, fingerprint = "resolved" if alert.ended else "firing", blake2b(repr(labels).encode(), digest_size=8)
        entry = {
            "status": status,
            "labels": labels,
            "annotations": annotations,
            "startsAt": _rfc3339(alert.began),
            "endsAt": _rfc3339(alert.ended) if alert.ended else "0001-01-01T00:00:00Z",
            "generatorURL": f"{self._panel_url}/#/alerts",
            "fingerprint": fingerprint.hexdigest(),
        }
        return {
            "version": "4",
            "groupKey": fingerprint.hexdigest(),
            "truncatedAlerts": 0,
            "status": status,
            "receiver": "tidewise",
            "groupLabels": labels,
            "commonLabels": labels,
            "commonAnnotations": annotations,
            "externalURL": self._panel_url,
            "alerts": [entry],
        }


def _key(each: Alert | Trouble) -> tuple[str, str, str]:
    return each.name, each.module, each.cause


def _rfc3339(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
