"""The messages between two parties: JSON and arrays. Nothing is pickled."""

import json
import socket
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as packing

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array

SIZES = struct.Struct("<QQ")  # of the JSON, and of the arrays after it
MAX_BYTES = 2**31
Note = dict[str, Any]


class Link:
    def __init__(self, connection: socket.socket, name: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.name, self._connection, self._reader = name, connection, connection.makefile("rb")

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    def wait_at_most(self, seconds: float | None) -> None:
        self._connection.settimeout(seconds)

    @contextmanager
    def waiting_longer(self, seconds: float) -> Iterator[None]:
        """For a step that is known to keep the other side busy."""
        usual_s = self._connection.gettimeout()
        self.wait_at_most(usual_s and usual_s + seconds)
        yield
        self.wait_at_most(usual_s)

    def send(self, note: Mapping[str, Any], **arrays: Array) -> None:
        text = json.dumps(note).encode()
        packed = packing.save({name: np.ascontiguousarray(each) for name, each in arrays.items()})
        with self._named_failures():
            self._connection.sendall(SIZES.pack(len(text), len(packed)) + text + packed)

    def receive(self, max_bytes: int = MAX_BYTES) -> tuple[Note, dict[str, Array]]:
        """Raises InputError if the other side refused to go on, and ConnectionError if it is gone."""
        with self._named_failures():
            text_size, packed_size = SIZES.unpack(self._reader.read(SIZES.size))
            if text_size + packed_size > max_bytes:
                raise ValueError
            note, arrays = dict(json.loads(self._reader.read(text_size))), packing.load(self._reader.read(packed_size))
        if "refusal" in note:
            raise InputError(f"{self.name} says: {note['refusal']!r}")
        return note, arrays

    def ask(self, note: Mapping[str, Any], **arrays: Array) -> tuple[Note, dict[str, Array]]:
        self.send(note, **arrays)
        return self.receive()

    def offer_of(self, kind: str) -> Note:
        """The host's first message, if it proposes what this party agreed to."""
        offer = self.receive()[0]
        if offer.get("kind") != kind:
            self.refuse(f"it joined for {kind!r}")
            raise InputError(f"the host offers {offer.get('kind')!r}, and this party joined for {kind!r}")
        return offer

    def refuse(self, why: str) -> None:
        with suppress(OSError):
            self.send({"refusal": why})

    @contextmanager
    def _named_failures(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError as error:
            raise ConnectionError(f"{self.name} did not answer within --timeout") from error
        except (OSError, ValueError, TypeError, RecursionError, struct.error, SafetensorError) as error:
            raise ConnectionError(f"the connection to {self.name} was lost") from error
