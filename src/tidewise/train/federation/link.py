"""The connection between two parties: JSON and arrays over TCP, with TLS off loopback. Nothing is pickled."""

import hmac
import ipaddress
import json
import socket
import ssl
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as packing

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array
from tidewise.contracts.client import token

PROTOCOL = "tidewise.federation 1"
SIZES = struct.Struct("<QQ")  # of the JSON, and of the arrays after it
MAX_BYTES, HELLO_BYTES, HELLO_S = 2**31, 4096, 10.0
RETRY_S = 0.2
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


@dataclass(frozen=True)
class Meeting:
    """Where and how the parties meet. The host's `certificate` holds its key too; a guest's is the one to trust."""

    address: str
    certificate: Path | None = None
    timeout_s: float = 600.0

    @contextmanager
    def hosting(self, count: int, say: Callable[[str], None]) -> Iterator[list[Link]]:
        """Wait for so many guests. Whoever lacks the token is turned away."""
        (host, port), tls, links = self._place(), self._tls(ssl.Purpose.CLIENT_AUTH), list[Link]()
        with ExitStack() as stack:
            with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as door:
                say(f"Waiting for {count} {'party' if count == 1 else 'parties'} on {host}:{door.getsockname()[1]}")
                while len(links) < count:
                    connection, (guest, *_) = door.accept()
                    try:
                        links.append(self._admitted(connection, tls, f"party {len(links) + 1}"))
                    except (OSError, InputError) as error:
                        say(f"Turned {guest} away: {error}")
                        continue
                    stack.callback(links[-1].close)
                    say(f"Party {len(links)} joined from {guest}")
            yield links

    @contextmanager
    def visiting(self) -> Iterator[Link]:
        """Keep trying until the host listens."""
        (host, port), tls = self._place(), self._tls(ssl.Purpose.SERVER_AUTH)
        until_s = time.monotonic() + self.timeout_s
        while True:
            try:
                connection = socket.create_connection((host, port), self.timeout_s)
                break
            except ConnectionRefusedError as error:
                if time.monotonic() > until_s:
                    raise ConnectionError(f"nobody listened on {self.address} within --timeout") from error
                time.sleep(RETRY_S)
        link = Link(tls.wrap_socket(connection, server_hostname=host) if tls else connection, "the host")
        try:
            link.ask({"protocol": PROTOCOL, "token": token()})
            link.wait_at_most(None)  # the host may be waiting for others
            yield link
        finally:
            link.close()

    def _admitted(self, connection: socket.socket, tls: ssl.SSLContext | None, name: str) -> Link:
        with ExitStack() as unless_admitted:
            unless_admitted.callback(connection.close)
            connection.settimeout(HELLO_S)
            link = Link(tls.wrap_socket(connection, server_side=True) if tls else connection, name)
            unless_admitted.callback(link.close)
            hello = link.receive(HELLO_BYTES)[0]
            same_token = hmac.compare_digest(str(hello.get("token")).encode(errors="replace"), token().encode())
            if hello.get("protocol") != PROTOCOL or not same_token:
                link.refuse(why := "the versions of Tidewise differ" if same_token else "the TIDEWISE_TOKEN is wrong")
                raise InputError(why)
            link.send({})
            link.wait_at_most(self.timeout_s)
            unless_admitted.pop_all()
        return link

    def _place(self) -> tuple[str, int]:
        host, _, port = self.address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65_535:
            raise InputError(f"the address is {self.address!r}; expected HOST:PORT")
        host, local = host.strip("[]"), host == "localhost"
        with suppress(ValueError):
            local = ipaddress.ip_address(host).is_loopback
        if not local and not (self.certificate and token()):
            raise InputError(f"{host} is not loopback, so the parties need --certificate and a TIDEWISE_TOKEN")
        return host, int(port)

    def _tls(self, purpose: ssl.Purpose) -> ssl.SSLContext | None:
        if self.certificate is None:
            return None
        try:
            if purpose == ssl.Purpose.SERVER_AUTH:
                return ssl.create_default_context(purpose, cafile=self.certificate)
            context = ssl.create_default_context(purpose)
            context.load_cert_chain(self.certificate)
        except OSError as error:
            wanted = "a certificate" if purpose == ssl.Purpose.SERVER_AUTH else "a certificate and its key"
            raise InputError(f"{self.certificate} should hold {wanted}, as PEM: {error}") from error
        return context
