"""Asking a cloud's metadata service whether this machine is about to be taken. Only `fleet join --poll` does."""

import json
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from threading import Event
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

BASE = "http://169.254.169.254"
EVERY_S, TIMEOUT_S, MAX_BYTES = 1.0, 2.0, 2**20
GCP_NOTICE_S = 30.0
AZURE_ENDINGS = ("Preempt", "Terminate", "Reboot", "Redeploy")

Poll = Callable[[str], float | None]
"""From the service's URL, the seconds that are left, or None if there is no notice."""


def _aws(base: str) -> float | None:
    token = _fetch(f"{base}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    try:
        action = _fetch(f"{base}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
    except HTTPError as error:
        if error.code == 404:
            return None
        raise
    return datetime.fromisoformat(json.loads(action)["time"]).timestamp() - time.time()


def _gcp(base: str) -> float | None:
    preempted = _fetch(f"{base}/computeMetadata/v1/instance/preempted", {"Metadata-Flavor": "Google"})
    return GCP_NOTICE_S if preempted.strip() == "TRUE" else None


def _azure(base: str) -> float | None:
    """The list has the events of the whole scale set. One that has started has no time."""
    headers = {"Metadata": "true"}
    events = json.loads(_fetch(f"{base}/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
    if not (endings := [event for event in events if event["EventType"] in AZURE_ENDINGS]):
        return None
    name = _fetch(f"{base}/metadata/instance/compute/name?api-version=2021-02-01&format=text", headers).strip()
    times = [event["NotBefore"] for event in endings if name in event["Resources"]]
    return min((parsedate_to_datetime(each).timestamp() - time.time() if each else 0.0 for each in times), default=None)


CLOUDS: dict[str, Poll] = {"aws": _aws, "gcp": _gcp, "azure": _azure}


def await_notice(poll: Poll, base: str, stopping: Event, note: Callable[[str], None]) -> float | None:
    """The seconds that are left, or None once `stopping` is set."""
    failing = False
    while not stopping.is_set():
        try:
            if (seconds := poll(base)) is not None:
                return max(seconds, 0.0)
            failing = False
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            if not failing:
                note(f"Cannot read the metadata service, and will keep trying: {error}")
            failing = True
        stopping.wait(EVERY_S)
    return None


def _fetch(url: str, headers: Mapping[str, str], method: str = "GET") -> str:
    with build_opener(ProxyHandler({})).open(
        Request(url, None, dict(headers), method=method), None, TIMEOUT_S
    ) as reply:
        return str(reply.read(MAX_BYTES).decode())
