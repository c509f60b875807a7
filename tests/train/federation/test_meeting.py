import datetime
import ipaddress
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.train.logs import until
from tidewise._errors import InputError
from tidewise.lab.servers import free_port
from tidewise.train.federation import meeting
from tidewise.train.federation.link import Link
from tidewise.train.federation.meeting import SECRET, Meeting


@contextmanager
def hosted(certificate=None, trusted=None):
    """A host that waits for one guest, who comes at the end. Yields its address and what it says."""
    address, said = f"127.0.0.1:{free_port()}", []

    def host():
        with Meeting(address, certificate).hosting(1, said.append) as (link,):
            link.send({"hello": 1})

    with ThreadPoolExecutor(1) as pool:
        pool.submit(host)
        until(lambda: said)
        try:
            yield address, said
        finally:
            with Meeting(address, trusted).visiting() as link:
                assert link.receive()[0] == {"hello": 1}


@contextmanager
def stranger(answer):
    """A host that lacks the secret, and talks to one guest with `answer(link)`."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:

        def serve():
            connection = meeting._host_tls(None)[0].wrap_socket(server.accept()[0], server_side=True)
            with closing(Link(connection, "guest")) as link, suppress(ConnectionError):
                answer(link)

        served = pool.submit(serve)
        yield f"127.0.0.1:{server.getsockname()[1]}"
        served.result()


def test_neither_the_secret_nor_the_controllers_token_is_sent(messages, secret, monkeypatch):
    monkeypatch.setenv("TIDEWISE_TOKEN", token := "the controller's own token")
    for _ in range(2):
        with hosted():
            pass
    assert secret not in str(messages) and token not in str(messages)
    proofs = [each.note[name] for each in messages for name in ("pake", "proof") if name in each.note]
    assert len(set(proofs)) == 8  # nothing is the same twice, so nothing can be replayed


def test_a_guest_with_another_secret_is_turned_away(monkeypatch, messages):
    with hosted() as (address, said), monkeypatch.context() as patch:
        exchange = meeting.SPAKE2_A
        patch.setattr(meeting, "SPAKE2_A", lambda _, *names: exchange(b"another secret, as long", *names))
        with pytest.raises(InputError, match=f"{SECRET} differs"), Meeting(address).visiting():
            pass
        assert not any("proof" in each.note for each in messages if each.to != "the host")
    assert sum("Turned" in each for each in said) == 1


def test_a_host_without_the_secret_is_not_believed():
    def answer(link):
        link.receive()
        link.send(link.ask({"pake": meeting.SPAKE2_B(b"a guess").start().hex()})[0])  # the guest's own proof

    with stranger(answer) as address, pytest.raises(InputError, match=SECRET), Meeting(address).visiting():
        pass


def test_a_relay_that_decrypts_the_connection_gets_nowhere():
    with hosted() as (address, said):

        def relay(guest):
            connection = socket.create_connection(("127.0.0.1", int(address.split(":")[1])))
            with closing(Link(meeting._guest_tls(None).wrap_socket(connection), "host")) as host:
                guest.send(host.ask(guest.receive()[0])[0])
                with pytest.raises(InputError, match="decrypts their connection"):
                    host.ask(guest.receive()[0])

        with stranger(relay) as between, pytest.raises(ConnectionError), Meeting(between).visiting():
            pass
    assert sum("Turned" in each for each in said) == 1


def test_a_guest_that_trusts_a_certificate_takes_no_other(tmp_path):
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=host")
    now, day, pem = datetime.datetime.now(), datetime.timedelta(2), serialization.Encoding.PEM
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(names, False)
    (trusted := tmp_path / "cert.pem").write_bytes(public := builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(private + public)
    with hosted(tmp_path / "both.pem", trusted):
        pass
    with hosted() as (address, _), pytest.raises(ssl.SSLCertVerificationError), Meeting(address, trusted).visiting():
        pass


@pytest.mark.parametrize(
    ("value", "fault"), [("", "is not set"), ("short", "has 5 characters"), ("t" * 20, "is the controller's")]
)
def test_a_secret_of_its_own_is_needed_on_loopback_too(value, fault, tidewise, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDEWISE_TOKEN", "t" * 20)
    monkeypatch.setenv(SECRET, value)
    status, _, error = tidewise("federate", "horizontal", "lr", "--parties", 3, "--out", tmp_path)
    assert status == 2 and f"{SECRET} {fault}" in error
