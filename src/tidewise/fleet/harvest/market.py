"""The price and the late share that a service's agent shows in its metrics."""

import math
import time
from collections import Counter
from http.client import HTTPException
from threading import Thread
from urllib.request import ProxyHandler, build_opener

from prometheus_client.parser import text_string_to_metric_families

from tidewise._errors import InputError
from tidewise.contracts.urls import http_url

EVERY_S, STALE_S = 0.15, 1.0  # a service too busy to answer for this long has nothing to spare either
MAX_BYTES = 16 * 2**20
FADE = 0.9
WANTED = ("tidewise_price", "tidewise_requests_total")


class Market:
    def __init__(self, url: str, bid: float) -> None:
        parts = http_url("--agent", url, "http://127.0.0.1:8000/metrics")
        if not 0 <= bid < math.inf:
            raise InputError(f"--bid is {bid}; expected a price of zero or more")
        self._url = parts._replace(path=parts.path if parts.path.strip("/") else "/metrics").geturl()
        self._bid, self._price, self._heard_s = bid, math.inf, -math.inf
        self._totals: Counter[str] | None = None
        self._late = self._all = 0.0
        self.trouble = ""
        self.module: str | None = None

    @property
    def outbid(self) -> bool:
        return time.monotonic() - self._heard_s > STALE_S or not (self._price < self._bid or self._price == 0)

    @property
    def late(self) -> float:
        return self._late / max(self._all, 1.0)

    def watch(self) -> None:
        Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        opener = build_opener(ProxyHandler({}))
        while True:
            try:
                with opener.open(self._url, timeout=STALE_S) as response:
                    self._url = response.url  # spare the service a redirect each time
                    self._read(response.read(MAX_BYTES).decode())
                self.trouble = ""
            except (OSError, HTTPException, ValueError) as error:
                self.trouble = f"cannot read the agent's price: {error}"
            time.sleep(EVERY_S)

    def _read(self, text: str) -> None:
        lines = "".join(line for line in text.splitlines(keepends=True) if line.startswith(WANTED))
        samples = [sample for family in text_string_to_metric_families(lines) for sample in family.samples]
        prices = [sample.value for sample in samples if sample.name == WANTED[0]]
        if not prices or any(map(math.isnan, prices)):
            raise ValueError(f"its metrics have no {WANTED[0]}")
        self.module = samples[0].labels.get("module", "")[:200] or None
        totals = Counter[str]()
        for sample in samples:
            if sample.name == WANTED[1] and math.isfinite(sample.value):
                totals[sample.labels.get("outcome", "")] += int(sample.value)
        news, self._totals = totals - (totals if self._totals is None else self._totals), totals
        self._late, self._all = FADE * self._late + news["late"] + news["shed"], FADE * self._all + news.total()
        self._price, self._heard_s = max(prices), time.monotonic()  # each worker has its own
