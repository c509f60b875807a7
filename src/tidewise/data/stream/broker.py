"""Reading one Kafka topic by offset, with librdkafka and no consumer group."""

import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tidewise._errors import InputError

URL = re.compile(r"kafka:/([^/@]+)/([\w.-]+)(?:\?skip=(\d+:\d+(?:,\d+:\d+)*))?")  # a Path has made one slash of two
CONFIG_VARIABLE = "TIDEWISE_KAFKA_CONFIG"
ANSWER_S = 10.0
FETCHED = 10_000  # messages at a time
OWN = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "earliest",
}
DEFAULTS = {"group.id": "tidewise", "fetch.wait.max.ms": 20}  # a fetch that waits holds up the next partition's


class OutageError(ConnectionError):
    """The broker did not answer in time."""


class Message(NamedTuple):
    offset: int
    text: bytes


def is_topic(path: Path) -> bool:
    return path.parts[:1] == ("kafka:",)


class Broker:
    def __init__(self, url: Path) -> None:
        if not (found := URL.fullmatch(url.as_posix())):
            raise InputError(
                f"expected a topic as kafka://HOST:PORT/TOPIC; credentials go in the file {CONFIG_VARIABLE}"
            )
        try:
            import confluent_kafka
        except ModuleNotFoundError:
            raise OSError("this needs confluent-kafka, from the 'kafka' extra: pip install 'tidewise[kafka]'") from None
        self._kafka: Any = confluent_kafka
        self._servers, self.topic, self.cluster = found[1], found[2], ""
        self._skipped = {tuple(map(int, each.split(":"))) for each in (found[3] or "").split(",") if each}
        self._fault = ""
        config = {**DEFAULTS, **_properties(), **OWN, "bootstrap.servers": self._servers, "error_cb": self._note}
        (quiet := logging.getLogger("tidewise.kafka")).addHandler(logging.NullHandler())
        try:
            self._consumer = self._kafka.Consumer(config, logger=quiet)
        except self._kafka.KafkaException as error:
            raise InputError(f"{CONFIG_VARIABLE}: {error.args[0].str()}") from None

    def partitions(self) -> list[int]:
        try:
            found = self._consumer.list_topics(self.topic, timeout=ANSWER_S)
        except self._kafka.KafkaException as error:
            raise self._outage(error.args[0]) from None
        if fault := found.topics[self.topic].error:
            if not self.cluster:
                raise InputError(f"cannot read the topic {self.topic!r} at {self._servers}: {fault.str()}")
            raise self._outage(fault)
        self.cluster = self.cluster or found.cluster_id or self._servers
        return sorted(found.topics[self.topic].partitions)

    def offsets(self, partition: int) -> tuple[int, int]:
        """The first that the broker still has, and the next that it will give out."""
        try:
            low, high = self._consumer.get_watermark_offsets(
                self._kafka.TopicPartition(self.topic, partition), ANSWER_S
            )
        except self._kafka.KafkaException as error:
            raise self._outage(error.args[0]) from None
        return low, high

    def messages(self, partition: int, start: int, until: int) -> Iterator[Message]:
        """Those that hold a row. A transaction that is still open ends them early."""
        if start >= until:
            return
        self._consumer.assign([self._kafka.TopicPartition(self.topic, partition, start)])
        heard_s = time.monotonic()
        try:
            while time.monotonic() - heard_s < ANSWER_S:
                for message in self._consumer.consume(min(FETCHED, until - start), 0.05):
                    if (fault := message.error()) and fault.code() != self._kafka.KafkaError._PARTITION_EOF:
                        raise self._outage(fault)
                    if fault or (offset := message.offset()) >= until:
                        return
                    text = (message.value() or b"").strip(b" \r\n")
                    if text and (partition, offset) not in self._skipped:
                        yield Message(offset, text)
                    start, heard_s = offset + 1, time.monotonic()
                    if start == until:
                        return
            raise self._outage(None)
        finally:
            self._consumer.unassign()

    def _note(self, error: Any) -> None:
        """librdkafka tells why a connection failed only here."""
        self._fault = self._fault or error.str()

    def _outage(self, error: Any) -> OutageError:
        self._consumer.poll(0)
        why, self._fault = self._fault or (error.str() if error else "it sent nothing"), ""
        return OutageError(f"Kafka at {self._servers} does not answer ({why})")


def _properties() -> dict[str, str]:
    """librdkafka's own settings, a NAME=VALUE on each line, as `kcat -F` takes them."""
    if not (file := os.environ.get(CONFIG_VARIABLE)):
        return {}
    try:
        lines = [line.strip() for line in Path(file).read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {CONFIG_VARIABLE}: {error}") from error
    pairs = (line.partition("=") for line in lines if line and not line.startswith("#"))
    return {name.strip(): value.strip() for name, _, value in pairs}
