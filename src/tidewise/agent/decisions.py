"""The decision log: a sample of what was served, and with what probability, as JSON Lines."""

import json
import logging
import math
import random
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from threading import Lock
from typing import Any

from tidewise._errors import InputError
from tidewise.agent.ledger import Ledger
from tidewise.agent.request import Request
from tidewise.contracts.curves import label

VERSION = 1
REQUESTS_PER_S = 200  # per process; past this they are sampled, and weighted to stand for the rest
BUFFERED = 10_000
ROTATE_BYTES = 2**30
LONGEST_TEXT = 256

Record = dict[str, Any]


class DecisionLog:
    def __init__(self, path: Path, explore: float) -> None:
        self._path, self._explore = path.absolute(), explore
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
        except OSError as error:
            raise InputError(f"log is {str(path)!r}, which cannot be written: {error.strerror}") from error
        self.reset()

    def reset(self) -> None:
        self._records: deque[Record] = deque()
        self._random = random.Random()
        self._writing = Lock()
        self._offered, self._rate, self._flushed_s = 0, 1.0, time.monotonic()
        self.dropped = 0

    def decide(
        self,
        request: Request | None,
        request_id: object,
        ledger: Ledger,
        tier: int,
        open_to: tuple[int, int],
        group: object,
        worth: float,
        price: float,
        chosen: int,
    ) -> tuple[int, Record | None]:
        """The tier to serve, and its record if the request is in the sample.

        Only a request in the sample explores, within `open_to`: the slice of tiers that fit its deadline and bounds.
        """
        weight = request.logged if request else None
        if weight is None:
            self._offered += 1
            weight = 1 / self._rate if self._random.random() < self._rate else 0.0
        if request_id is None:
            request_id = (request and request.id) or f"{self._random.getrandbits(64):016x}"
        if request:
            request.logged, request.id = weight, request_id
        if not weight:
            return tier, None
        tiers = range(*open_to) or range(tier, tier + 1)
        served = self._random.choice(tiers) if self._random.random() < self._explore else tier
        probability = (1 - self._explore) * (served == tier) + self._explore / len(tiers) * (served in tiers)
        features = group if isinstance(group, Mapping) else {"group": group}
        return served, {
            **{str(name): _cell(feature) for name, feature in features.items()},
            "version": VERSION,
            "time": round(time.time(), 3),
            "id": _cell(request_id),
            "knob": ledger.name,
            "tier": ledger.labels[served],
            "probability": probability,
            "weight": weight,
            "chosen": ledger.labels[chosen],
            "worth": worth,
            "price": price if math.isfinite(price) else None,
        }

    def append(self, record: Record, cost_ms: float) -> None:
        if len(self._records) >= BUFFERED:
            self.dropped += 1
            return
        record["cost"] = round(cost_ms, 6)
        self._records.append(record)

    def flush(self) -> None:
        """Called off the request path. One append per batch keeps several workers' lines whole."""
        with self._writing:
            now_s = time.monotonic()
            self._rate = min(1.0, REQUESTS_PER_S * max(now_s - self._flushed_s, 0.1) / max(self._offered, 1))
            self._offered, self._flushed_s = 0, now_s
            lines = [json.dumps(self._records.popleft()) + "\n" for _ in range(len(self._records))]
            if not lines:
                return
            try:
                self._write("".join(lines).encode())
            except OSError as error:
                if not self.dropped:
                    logging.getLogger("tidewise").warning("Dropping decisions: cannot write %s: %s", self._path, error)
                self.dropped += len(lines)

    def _write(self, batch: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            written = file.write(batch)
            size = file.tell()
            if written < len(batch):  # the disk is full; half a line would spoil the file for its readers
                file.truncate(size - written)
                raise OSError("no space left")
        if size >= ROTATE_BYTES and self._path.stat().st_size >= ROTATE_BYTES:
            self._path.replace(self._path.with_suffix(f".1{self._path.suffix}"))


def _cell(value: object) -> str | None:
    return None if value is None else label(value)[:LONGEST_TEXT]
