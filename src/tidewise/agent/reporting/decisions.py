"""The decision log: a sample of what was served, and with what probability, as JSON Lines."""

import json
import logging
import math
import os
import random
import time
from collections import Counter, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any, Protocol

from tidewise._errors import InputError
from tidewise.agent.knob_state import KnobState
from tidewise.contracts.curves import LONGEST_TEXT, feature_column, label
from tidewise.control.knob_meter import Block

VERSION = 1
REQUESTS_PER_S = 200  # per process; past this they are sampled, and weighted to stand for the rest
BUFFERED = 10_000
ROTATE_BYTES = 2**30
LONGEST_ID = 256

Record = dict[str, Any]


class Sampled(Protocol):
    """A request is in the sample with all of its blocks, under one ID, or with none."""

    id: object
    log_weight: float | None


class DecisionLog:
    def __init__(self, path: Path, explore: float, faults: Counter[str]) -> None:
        self._path, self._explore, self._faults = path.absolute(), explore, faults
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
        self._offered, self._rate, self._rated_s = 0, 1.0, time.monotonic()
        self.at_once = False
        """Write the blocks that no client waits for as they end, since this process may be killed without notice."""

    def sample(
        self, knob: KnobState, block: Block, chosen: int, request: Sampled | None, explore: bool
    ) -> Record | None:
        """The block's record, if its request is in the sample. Only those explore, which changes the block's tier."""
        weight, request_id = request.log_weight if request else None, block.id
        if weight is None:
            self._offered += 1
            weight = 1 / self._rate if self._random.random() < self._rate else 0.0
        if request_id is None:
            request_id = (request and request.id) or f"{self._random.getrandbits(64):016x}"
        if request:
            request.log_weight, request.id = weight, request_id
        if not weight:
            return None
        tier, share = block.tier, self._explore if explore else 0.0
        tiers = range(min(knob.low, block.allowed - 1), block.allowed)
        block.tier = served = self._random.choice(tiers) if self._random.random() < share else tier
        features = block.group if isinstance(block.group, Mapping) else {"group": block.group}
        return {
            **{feature_column(str(name)): _cell(feature) for name, feature in features.items()},
            "version": VERSION,
            "time": round(time.time(), 3),
            "id": _cell(request_id, LONGEST_ID),
            "knob": knob.name,
            "tier": knob.labels[served],
            "probability": (1 - share) * (served == tier) + share / len(tiers) * (served in tiers),
            "weight": weight,
            "chosen": knob.labels[chosen],
            "worth": block.worth,
            "price": block.price if math.isfinite(block.price) else None,
            # What `tidewise capacity` needs, to say what other prices would do.
            "tier_values": [float(f"{block.worth * gain:.4g}") for gain in block.gains],
            "tier_costs": [float(f"{block.size * ms:.4g}") for ms in knob.meter.cost_ms],
        }

    def append(self, record: Record, cost_ms: float, awaited: bool) -> None:
        if len(self._records) >= BUFFERED:
            self._faults["log_dropped"] += 1
            return
        record["cost"] = round(cost_ms, 6)
        self._records.append(record)
        if self.at_once and not awaited:
            self._drain()

    def flush(self) -> None:
        """Called off the request path. It also sets the share of requests to sample from now on."""
        now_s = time.monotonic()
        self._rate = min(1.0, REQUESTS_PER_S * max(now_s - self._rated_s, 0.1) / max(self._offered, 1))
        self._offered, self._rated_s = 0, now_s
        self._drain()

    def _drain(self) -> None:
        """One append per batch keeps several workers' lines whole."""
        with self._writing:
            lines = [json.dumps(self._records.popleft()) + "\n" for _ in range(len(self._records))]
            if not lines:
                return
            try:
                self._write("".join(lines).encode())
            except OSError as error:
                if not self._faults["log_dropped"]:
                    logging.getLogger("tidewise").warning("Dropping decisions: cannot write %s: %s", self._path, error)
                self._faults["log_dropped"] += len(lines)

    def _write(self, batch: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            written = file.write(batch)
            size = file.tell()
            if written < len(batch):  # the disk is full; half a line would spoil the file for its readers
                file.truncate(size - written)
                raise OSError("no space left")
        if size >= ROTATE_BYTES:
            with suppress(OSError):  # another worker is at it, or the next batch tries again
                self._rotate()

    def _rotate(self) -> None:
        """One worker does it, or a second would put the new, short file in the place of the full one."""
        earlier, dropped = self._path.with_suffix(f".1{self._path.suffix}"), 0
        with self._path.open("ab") as full:
            if os.name == "posix":
                import fcntl

                fcntl.flock(full, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(stat := self._path.stat(), os.fstat(full.fileno())) or stat.st_size < ROTATE_BYTES:
                return
            with suppress(FileNotFoundError), earlier.open("rb") as file:
                dropped = sum(piece.count(b"\n") for piece in iter(partial(file.read, 2**18), b""))
            if os.name != "posix":  # where an open file cannot be renamed
                full.close()
            self._path.replace(earlier)
        if dropped:
            self._faults["log_rotated_out"] += dropped
            logging.getLogger("tidewise").warning("Dropped the %s oldest decisions, to rotate %s", dropped, self._path)


def _cell(value: object, longest: int = LONGEST_TEXT) -> str | None:
    return None if value is None else label(value)[:longest]
