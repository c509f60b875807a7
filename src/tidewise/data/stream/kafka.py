"""A Kafka topic as a log that grows. Each partition stands for a file, and each message for a row.

A mark's `line` is the partition's next offset. So the checkpoint holds the offsets along with what was learned from
them, and the broker is told of none.
"""

import codecs
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from tidewise._errors import InputError
from tidewise.contracts.position import Mark, Part
from tidewise.contracts.spec import Header
from tidewise.data.files.formats import layout_of
from tidewise.data.files.layout import HEAD_LINES
from tidewise.data.stream.blocks import Block, Source, TextBlock
from tidewise.data.stream.broker import Broker, Message, OutageError
from tidewise.data.stream.cutting import BLOCK_BYTES
from tidewise.data.stream.log import BLOCK_ROWS, ChangedError, Log


@dataclass(kw_only=True)
class MessageBlock(TextBlock):
    partition: int

    def place(self, row: int) -> str:
        where = f"{self.partition}:{self.records[row, 2]}"
        return f"{self.source.path}, offset {self.records[row, 2]} (to pass over it, add ?skip={where} to the URL)"


class Topic(Log):
    def __init__(self, url: Path, columns: Sequence[str], header: Header | None, say: Callable[[str], None]) -> None:
        super().__init__(url, columns, partly=True, growing=True, header=header)
        self._broker, self._say = Broker(url), say
        self._partitions, self._told = self._named(), set[str]()
        self._sources_of: dict[int, Source] = {}
        self._recent: dict[tuple[str, Mark, Mark], Block] = {}  # so that a small round is fetched only once

    def name_of(self, file: Path) -> str:
        return f"{file.as_posix()}@{self._broker.cluster}"

    def unread(self, marks: Mapping[str, Mark]) -> tuple[dict[str, Mark], Iterator[Block]]:
        return dict(marks), self._new(marks)

    def blocks_of(self, part: Part) -> Iterator[Block]:
        """While the broker is away this raises InterruptedError, and whoever asked keeps its place."""
        if block := self._recent.get((part.file, part.start, part.end)):
            yield block
            return
        reached = part.start
        try:
            for block in (
                self._between(self._partitions[part.file], part.start, part.end.line)
                if part.file in self._partitions
                else ()
            ):
                reached = block.end
                yield block
        except OutageError as error:
            self._tell(f"{error}; waiting for it")
            raise InterruptedError(str(error)) from error
        if reached.rows != part.end.rows:
            raise ChangedError.of(Path(part.file.rpartition("@")[0]))

    def _named(self) -> dict[str, int]:
        return {self.name_of(Path(self._broker.topic, str(number))): number for number in self._broker.partitions()}

    def _new(self, marks: Mapping[str, Mark]) -> Iterator[Block]:
        self._recent, kept_bytes = {}, 0
        try:
            self._partitions = self._named()
            for name, partition in self._partitions.items():
                mark, (low, high) = marks.get(name, Mark(line=0)), self._broker.offsets(partition)
                self._check(partition, mark if name in marks else Mark(line=low), low, high)
                for block in self._between(partition, mark.model_copy(update={"line": max(mark.line, low)}), high):
                    if (kept_bytes := kept_bytes + len(block.data)) < BLOCK_BYTES:
                        self._recent[name, block.start, block.end] = block
                    yield block
            self._told = {text for text in self._told if "waiting" not in text}
        except OutageError as error:
            self._tell(f"{error}; waiting for it")

    def _check(self, partition: int, mark: Mark, low: int, high: int) -> None:
        where = f"partition {partition} of {self._broker.topic}"
        if mark.line > high:
            found = f"{where} ends at offset {high:,}, and the checkpoint has learned up to {mark.line:,}"
            raise InputError(f"{found}; if the topic was made anew, give it another name or choose another --out")
        if mark.line < low:
            self._tell(f"The broker dropped offsets {mark.line:,} to {low - 1:,} of {where} before they were learned")

    def _between(self, partition: int, mark: Mark, until: int) -> Iterator[MessageBlock]:
        held, size = list[Message](), 0
        for message in chain(self._broker.messages(partition, mark.line, until), [None]):
            if message:
                held.append(message)
                size += len(message.text)
            if held and (message is None or len(held) == BLOCK_ROWS or size >= BLOCK_BYTES):
                yield (block := self._block(partition, mark, held))
                mark, held, size = block.end, [], 0

    def _block(self, partition: int, start: Mark, messages: Sequence[Message]) -> MessageBlock:
        offsets, texts = zip(*messages, strict=True)
        ends = np.cumsum(list(map(len, texts)))
        data, records = (
            np.frombuffer(bytearray().join(texts), np.uint8),
            np.stack([np.append(0, ends[:-1]), ends, offsets], 1),
        )
        end = Mark(rows=start.rows + len(texts), offset=start.offset + len(data), line=offsets[-1] + 1)
        block = MessageBlock(
            self._source_of(partition, texts), start, end, data=data, records=records, partition=partition
        )
        for row, text in enumerate(texts) if data.max() > 127 or not data.min() else ():
            try:
                if "\0" in codecs.decode(text, "utf-8"):
                    raise ValueError
            except ValueError:
                raise InputError(f"{block.place(row)} is not UTF-8 text; Avro and Protobuf are not read") from None
        if self.partly:
            block.find_columns()
        return block

    def _source_of(self, partition: int, texts: Sequence[bytes]) -> Source:
        if partition not in self._sources_of:
            path, lines = (
                Path(self._broker.topic, str(partition)),
                [text.decode(errors="replace") for text in texts[:HEAD_LINES]],
            )
            if 2 * sum(line.startswith("{") for line in lines) > len(lines):
                layout = layout_of(path, (), ["{}"])  # a message that is at fault is then named by its offset
            elif (layout := layout_of(path, (), lines, self.header or Header())).kind == "csv":
                if self.header is None or not (names := self.header.names_for(len(layout.names))):
                    raise InputError(f"the messages of {path} are not JSON; name their columns with --columns a,b,c")
                layout = replace(layout, names=names, header_line=0)
            self._sources_of[partition] = Source(path, layout)
        return self._sources_of[partition]

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._say(text)
