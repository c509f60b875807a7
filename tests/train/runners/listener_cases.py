"""In a private network namespace, which `test_processes.py` makes. It has one address besides loopback."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from tidewise.train import ParameterServer, launch
from tidewise.train.distributed.cluster import connected, node_address

OWN, OTHER = "192.0.2.1", "198.51.100.1"  # from the ranges that are kept for documentation
SET_ADDRESS = 0x8916  # SIOCSIFADDR


@pytest.fixture(scope="module", autouse=True)
def own_address():
    assert {name for name, state in psutil.net_if_stats().items() if state.isup} == {"lo"}, (
        "this is not a private network namespace"
    )
    with socket.socket() as control:
        request = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(OWN))
        fcntl.ioctl(control, SET_ADDRESS, request)


def listening(_=None):
    links = psutil.Process().net_connections("tcp")
    return {link.laddr.ip.removeprefix("::ffff:") for link in links if link.status == psutil.CONN_LISTEN}


def test_a_cluster_with_another_machine_needs_trust(monkeypatch):
    with pytest.raises(ValueError, match=f"a node at {OTHER}.*--trust-network"):
        launch(listening, address=f"{OTHER}:6379")
    nodes = [{"NodeManagerAddress": OWN, "Alive": True}, {"NodeManagerAddress": OTHER, "Alive": False}]
    util = SimpleNamespace(get_node_ip_address=lambda: OWN)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True, nodes=nodes.copy, util=util))
    assert node_address() == "127.0.0.1"
    nodes[1]["Alive"] = True
    for start in (node_address, lambda: ParameterServer(4), lambda: launch(listening)):
        with pytest.raises(ValueError, match=f"a node at {OTHER}.*--trust-network"):
            start()
    assert node_address(trust_network=True) == OWN


def test_under_a_launcher_only_trust_opens_a_port_to_other_machines(monkeypatch):
    given = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": OWN, "GLOO_SOCKET_IFNAME": "lo:1"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"meet at {OWN}.*--trust-network"):
        launch(listening)
    assert launch(listening, trust_network=True) == [{OWN}]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")  # all the workers are on this machine
    assert launch(listening) == [{"127.0.0.1"}]


@pytest.mark.parametrize(
    ("host", "mode", "message"), [(OWN, "token", "RAY_USE_TLS=1"), ("127.0.0.1", "disabled", "RAY_AUTH_MODE=token")]
)
def test_a_node_that_would_be_open_does_not_join(tidewise, tmp_path, monkeypatch, host, mode, message):
    monkeypatch.setenv("TIDEWISE_FLEET", str(tmp_path))
    monkeypatch.setenv("RAY_AUTH_MODE", mode)
    with socket.create_server((host, 0)) as head:
        status, _, error = tidewise("fleet", "join", f"{host}:{head.getsockname()[1]}", "--pool", "spot")
    assert status == 2 and message in error and "--trust-network" in error


def test_a_private_ray_wants_its_token_whatever_the_environment_says(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    with connected(None) as ray:
        program = f"import ray; ray.init({ray.get_runtime_context().gcs_address!r})"
        with_token, without = (
            subprocess.run([sys.executable, "-c", program], env=os.environ | changes, capture_output=True, text=True)
            for changes in ({}, {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""})
        )
    assert with_token.returncode == 0, with_token.stderr
    assert without.returncode and "authentication" in without.stderr.lower()
    assert os.environ["RAY_AUTH_MODE"] == "disabled"
