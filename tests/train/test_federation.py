"""The parties are threads here, on real sockets; `benchmarks/models/federation.py` runs them as processes."""

import datetime
import ipaddress
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.train.logs import auc_of, clicks, predicted, write
from tidewise._errors import InputError
from tidewise.cli.federate import join
from tidewise.contracts.model import Bundle
from tidewise.features import index
from tidewise.lab.servers import free_port
from tidewise.tables.log import Log
from tidewise.train.federation import horizontal, secure
from tidewise.train.federation.link import Link, Meeting
from tidewise.train.federation.rows import ids_of


@pytest.fixture
def federated(tidewise, tmp_path):
    """Run the host's command, with a guest for each file. Returns its result, and what each guest raised."""

    def run(kind, model, guests, *flags, **joining):
        address = f"127.0.0.1:{free_port()}"
        with ThreadPoolExecutor(len(guests)) as pool:
            joined = [
                pool.submit(join, kind, each, each.with_suffix(""), address, timeout=120, **joining) for each in guests
            ]
            result = tidewise(
                "federate", kind, model, *flags, "--out", tmp_path / "host", "--listen", address, "--json"
            )
        return *result, [each.exception() for each in joined]

    return run


def figures(text):
    return json.loads(next(line for line in text.splitlines() if line.startswith("{")))


def test_horizontal_parties_learn_what_none_could_alone(federated, tidewise, tmp_path):
    rows, later = clicks(4500), clicks(1500, seed=1)
    halves = [[row for row in rows if (row["device"] in "01") == low] for low in (True, False)]
    halves[0][0]["site"] = "in one row"
    files, test = (
        [write(tmp_path / f"{n}.csv", half) for n, half in enumerate(halves)],
        write(tmp_path / "t.csv", later),
    )
    flags = "--parties", 2, "--epochs", 6, "--set", "lr=0.1", "--set", "bf16=false"
    status, text, error, failures = federated("horizontal", "fm", files, *flags)
    assert error.count("Precision: float32") == 2
    assert status == 0 and failures == [None, None] and figures(text)["auc"] > 0.8
    assert figures(text)["ids"] < 30 + 4 + 2 + 13 + 2 + 2 + 17 + 1  # so not the site that one row has
    scores = predicted(tidewise, tmp_path / "host", test)
    np.testing.assert_array_equal(scores, predicted(tidewise, tmp_path / "1", test))
    tidewise("train", "fm", files[0], "--out", tmp_path / "alone", "--set", "bf16=false")
    assert auc_of(later, scores) > max(auc_of(later, predicted(tidewise, tmp_path / "alone", test)) + 0.03, 0.83)
    assert secure.telemetry.FLWR_TELEMETRY_ENABLED == "0" and os.environ["FLWR_DISABLE_UPDATE_CHECK"] == "1"


@pytest.mark.parametrize("stages", [0, 1, 2, 3])
def test_the_mean_is_exact_and_masked_whenever_a_party_drops_out(stages, monkeypatch):
    meeting, seen, said = Meeting(f"127.0.0.1:{free_port()}", timeout_s=120), [], []
    unpack = secure._unpacked
    monkeypatch.setattr(secure, "_unpacked", lambda packed: seen.append(unpack(packed)) or unpack(packed))

    def party(number):
        contributor = secure.Contributor(lambda given: [given[0] + number], 10 * number)
        with meeting.visiting() as link:
            link.send({"rows": 10 * number})
            for _ in range(stages if number == 3 else 8):
                link.send({}, **contributor.answer(link.receive()[1]["message"]))

    with ThreadPoolExecutor(3) as pool:
        pool.map(party, (1, 2, 3))
        with meeting.hosting(3, said.append) as links:
            averager = secure.Averager([(link, link.receive()[0]["rows"]) for link in links], said.append)
            (mean,), rows = averager.mean([np.zeros(50)])
    np.testing.assert_allclose(mean, 14 / 6 if stages == 3 else 5 / 3, atol=1e-4)
    assert rows == (60 if stages == 3 else 30) and "Going on without party" in said[-1]
    replies = [each.content for each in seen if "masked_params" in each.content.config_records["secaggplus_configs"]]
    for reply in replies:
        masked = np.frombuffer(reply.config_records["secaggplus_configs"]["masked_params"][1][-400:], np.int64)
        assert masked.std() > 2**28 and not any(map(len, reply.array_records.values()))
    assert len(replies) >= 2


def test_a_party_with_one_class_stops_all_before_any_round(federated, tmp_path, monkeypatch):
    monkeypatch.setattr(horizontal, "Averager", None)
    files = [write(tmp_path / f"{n}.csv", clicks(200, labels=("0", n))) for n in "10"]
    status, _, error, failures = federated("horizontal", "lr", files, "--parties", 2)
    assert status == 2 and "its label has one class" in error and all(isinstance(each, InputError) for each in failures)


def split(rows, folder, first=0):
    """The advertiser has the slot, and the publisher all else, of nine users in ten and in another order."""
    rows = [row | {"id": f"-u{first + number}"} for number, row in enumerate(rows)]
    own = [{name: row[name] for name in ("id", "click", "slot")} for row in rows]
    theirs = [{"User": row["id"], **{name: row[name] for name in ("site", "device", "tags", "price")}} for row in rows]
    return write(folder / f"own{first}.csv", own), write(folder / f"theirs{first}.csv", theirs[: len(rows) // 10 : -1])


def test_a_split_model_learns_across_the_parties_and_scores_alike_after_export(federated, tidewise, tmp_path):
    rows, later, host = clicks(4000), clicks(1000, seed=1), tmp_path / "host"
    own, theirs = split(rows, tmp_path)
    status, text, _, failures = federated("vertical", "deepfm", [theirs], own, "--epochs", 6, column="user")
    assert status == 0 and failures == [None] and figures(text)["common_rows"] == 3599

    def scores(own, theirs):
        assert tidewise("predict", tmp_path / "theirs0", theirs, "--out", tmp_path / "partner.csv")[0] == 0
        return predicted(tidewise, host, own, "--partner", tmp_path / "partner.csv")

    held = index.shard_of(ids_of(list(Log(own, ["id"]).blocks()), "id"), 2**20) < 0.1 * 2**20
    labels, chances = np.array([row["click"] == "1" for row in rows])[held], scores(own, theirs)[held]
    assert -np.log(np.where(labels, chances, 1 - chances)).mean() == pytest.approx(figures(text)["log_loss"], abs=1e-5)
    assert auc_of(later[101:], scores(*split(later, tmp_path, 9000))[101:]) > 0.82  # it takes the slot and the device
    assert "site" not in Bundle.load(host).spec.columns and "click" not in (tmp_path / "theirs0/spec.json").read_text()
    status, _, error = tidewise("predict", host, own, "--out", tmp_path / "scores.csv")
    assert status == 2 and "--partner" in error


def test_parties_with_no_ids_in_common_are_told_before_any_work(federated, tmp_path):
    own, theirs = split(clicks(100), tmp_path)[0], split(clicks(100), tmp_path, 500)[1]
    status, _, error, (failure,) = federated("vertical", "lr", [theirs], own, column="user")
    assert status == 2 and "no IDs in common" in error and "no IDs in common" in str(failure)
    assert not (tmp_path / "host").exists() and not (tmp_path / "theirs500").exists()


def test_a_publishers_bad_cell_is_named_only_to_itself(federated, tmp_path):
    own = write(tmp_path / "own.csv", [{"id": number, "y": number % 2} for number in range(60)])
    theirs = write(tmp_path / "theirs.csv", [{"id": n, "pay": n + 0.5 if n else "secret"} for n in range(60)])
    status, _, error, (failure,) = federated("vertical", "lr", [theirs], own)
    assert status == 2 and "secret" not in error and "line 2: pay is 'secret'" in str(failure)


def test_tls_and_the_token_let_in_only_who_has_them(tmp_path, monkeypatch):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=host"),
        datetime.datetime.now(),
    )
    day, names = datetime.timedelta(2), x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day).add_extension(names, False)
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(public := builder.sign(key, hashes.SHA256()).public_bytes(pem))
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (tmp_path / "both.pem").write_bytes(public + private)
    address, said, send = f"127.0.0.1:{free_port()}", [], Link.send
    monkeypatch.setenv("TIDEWISE_TOKEN", "right")

    def host():
        with Meeting(address, tmp_path / "both.pem").hosting(1, said.append) as (link,):
            link.send({"hello": 1})

    with ThreadPoolExecutor(1) as pool:
        hosted = pool.submit(host)
        with pytest.raises(ConnectionError), Meeting(address).visiting():
            pass
        with monkeypatch.context() as patch, pytest.raises(InputError, match="TIDEWISE_TOKEN is wrong"):
            patch.setattr(Link, "send", lambda link, note: send(link, note | {"token": "wrong"}))
            Meeting(address, tmp_path / "cert.pem").visiting().__enter__()
        with Meeting(address, tmp_path / "cert.pem").visiting() as link:
            assert link.receive()[0] == {"hello": 1}
        hosted.result()
    assert sum("Turned" in each for each in said) == 2


def test_an_address_off_loopback_needs_tls():
    with pytest.raises(InputError, match="--certificate and a TIDEWISE_TOKEN"):
        Meeting("host.invalid:1")._place()


def test_a_host_cannot_make_a_party_run_code(tmp_path):
    with pytest.raises(InputError, match="federation trains lr"):
        horizontal.check(horizontal.Job("examples/own_model.py:Gated", Path("log.csv"), tmp_path))
