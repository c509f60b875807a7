import ipaddress
import os
import ssl
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.train.logs import until
from tidewise.lab.servers import free_port
from tidewise.serve.access import TOKEN_VARIABLE, required_token

TOKEN = "0123456789abcdef"


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name, day = x509.Name.from_rfc4514_string("CN=scorer"), timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    file = tmp_path / "cert-and-key.pem"
    file.write_bytes(signed.public_bytes(pem) + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return file


@pytest.mark.parametrize(
    ("host", "token", "tls", "message"),
    [
        ("0.0.0.0", "", False, "needs a token (export TIDEWISE_SERVE_TOKEN="),
        ("::", "", True, "needs a token"),
        ("", "", False, "pass --trust-network"),
        ("0.0.0.0", TOKEN, False, "needs --certificate"),
        ("127.0.0.1", "short", False, "16 or more"),
        ("0.0.0.0", "the controller's token", True, "give it one of its own"),
    ],
)
def test_a_service_that_would_be_open_does_not_start(tidewise, monkeypatch, certificate, host, token, tls, message):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    monkeypatch.setenv("TIDEWISE_TOKEN", "the controller's token")
    status, _, error = tidewise("serve", "no-such-model", "--host", host, *["--certificate", certificate] * tls)
    assert status == 2 and message in error


def test_what_may_start(monkeypatch, certificate):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    assert [required_token(host, None, False) for host in ("127.0.0.2", "localhost", "::1")] == [None] * 3
    assert required_token("0.0.0.0", None, True) is None
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert required_token("0.0.0.0", certificate, False) == required_token("0.0.0.0", None, True) == TOKEN
    certificate.write_text(certificate.read_text().partition("-----BEGIN PRIVATE")[0])
    with pytest.raises(ValueError, match="expected a certificate and its unencrypted key"):
        required_token("0.0.0.0", certificate, False)


@pytest.mark.parametrize("folder", ["clicks_model", "bundle"])
def test_over_tls_only_a_health_check_needs_no_token(request, certificate, folder):
    port, verify = free_port(), ssl.create_default_context(cafile=certificate)
    command = "-m", "tidewise", "serve", request.getfixturevalue(folder), "--port", port, "--certificate", certificate
    route = ("POST", "/score") if folder == "clicks_model" else ("GET", "/rank?user=1")
    with (
        subprocess.Popen([sys.executable, *map(str, command)], env={**os.environ, TOKEN_VARIABLE: TOKEN}) as server,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=verify, trust_env=False, timeout=60) as client,
    ):

        def health():
            assert server.poll() is None
            with suppress(httpx.ConnectError):
                return client.get("/healthz").json()

        def status(method, path, authorization):
            headers = {"Authorization": authorization} if authorization else {}
            return client.request(method, path, json={"rows": [{}]}, headers=headers).status_code

        try:
            assert until(health) == {"status": "ok"}
            for asked in (route, ("GET", "/metrics")):
                given = (None, "Bearer", f"Bearer {TOKEN}0", f"Basic {TOKEN}", b"Bearer \xff", f"bearer {TOKEN}")
                assert [status(*asked, each) for each in given] == [401] * 5 + [200]
            assert "refused" in client.get("/healthz", headers={"Authorization": f"Bearer {TOKEN}"}).json()
        finally:
            server.terminate()
