"""Delivering alerts in the format of Alertmanager's webhook."""

import logging
from collections import deque
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any

import httpx

from tidewise.controller.alerts.alert import Alert

MOST_UNSENT = 1000
RETRY_S, LONGEST_RETRY_S = 1.0, 60.0

logger = logging.getLogger("tidewise.controller")


class Webhook:
    def __init__(self, client: httpx.AsyncClient, url: str, panel_url: str) -> None:
        self._client, self._url, self._panel_url = client, url, panel_url
        self.unsent: deque[Alert] = deque()
        self.trouble = ""
        self._retry_s, self._next_s = RETRY_S, 0.0

    def enqueue(self, alert: Alert) -> None:
        if len(self.unsent) >= MOST_UNSENT:
            dropped = self.unsent[1]  # the first may be under way
            del self.unsent[1]
            logger.error("The webhook is %d alerts behind, and will not be told of %r", MOST_UNSENT, dropped.summary)
        self.unsent.append(alert)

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
                logger.warning("The webhook failed: %s. It is %s", self.trouble, "retried" if again else "not retried")
            if again:
                self._next_s, self._retry_s = now_s + self._retry_s, min(2 * self._retry_s, LONGEST_RETRY_S)
            else:
                self.unsent.popleft()
                self._retry_s = RETRY_S

    def _payload(self, alert: Alert) -> dict[str, Any]:
        named = {"alertname": alert.name, "severity": alert.severity, "module": alert.module, "cause": alert.cause}
        labels, annotations = {key: value for key, value in named.items() if value}, {"summary": alert.summary}
        if alert.closed_by:
            annotations["closed_by"] = alert.closed_by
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


def _rfc3339(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
