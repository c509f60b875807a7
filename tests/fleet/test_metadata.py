"""Against a mock on loopback, which answers as each cloud documents. No real service is ever asked."""

import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Event, Thread

import pytest

from tidewise.fleet import metadata


class Mock(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.reply(self.headers["X-aws-ec2-metadata-token-ttl-seconds"] and self.path == "/latest/api/token", "key")

    def do_GET(self):
        path, headers, due = self.path.partition("?")[0], self.headers, self.server.due
        if path == "/latest/meta-data/spot/instance-action":
            action = due and json.dumps({"action": "terminate", "time": f"{due:%Y-%m-%dT%H:%M:%SZ}"})
            self.reply(headers["X-aws-ec2-metadata-token"] == "key", action)
        elif path == "/computeMetadata/v1/instance/preempted":
            self.reply(headers["Metadata-Flavor"] == "Google", "TRUE" if due else "FALSE")
        elif path == "/metadata/scheduledevents":
            events = [("Preempt", "other", ""), ("Freeze", "vm", "")]
            events += [("Preempt", "vm", format_datetime(due, usegmt=True))] if due else []
            listed = [{"EventType": kind, "Resources": [name], "NotBefore": when} for kind, name, when in events]
            self.reply(headers["Metadata"] == "true", json.dumps({"Events": listed}))
        else:
            self.reply(headers["Metadata"] == "true" and path == "/metadata/instance/compute/name", "vm")

    def reply(self, allowed, text):
        self.send_response(
            503 if self.server.failures and self.server.failures.pop() else (200 if text else 404) if allowed else 401
        )
        self.end_headers()
        self.wfile.write((text or "").encode())

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("cloud", metadata.CLOUDS)
def test_a_notice_is_heard_despite_an_outage(cloud, monkeypatch):
    monkeypatch.setattr(metadata, "EVERY_S", 0.01)
    with HTTPServer(("127.0.0.1", 0), Mock) as server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            server.due, server.failures, notes = None, [], []
            poll, base = metadata.CLOUDS[cloud], f"http://127.0.0.1:{server.server_port}"
            assert poll(base) is None
            server.due, server.failures = datetime.now(UTC) + timedelta(seconds=30), [True] * 3
            assert 10 < metadata.await_notice(poll, base, Event(), notes.append) <= 30 and len(notes) == 1
        finally:
            server.shutdown()
