"""Reaching a Ray cluster, or starting a private one that stays on loopback and contacts nothing outside."""

import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

from tidewise._errors import InputError
from tidewise._private_names import keep_ray_on_loopback
from tidewise.contracts.addresses import LOOPBACK, is_this_machine

START_S = 300.0
PRIVATE_CPUS = 1024  # workers may outnumber this machine's cores
OBJECT_STORE_BYTES = 2**27  # rows do not go through it
LONGEST_TEMP = 16  # the paths of Ray's sockets under it may have 103 bytes

UNTRUSTED = (
    "and workers and shards talk unencrypted; if only your own machines can reach that network, or a mesh encrypts it,"
    " pass --trust-network (in Python, trust_network=True)"
)
QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or it finds its address by the route to a public DNS server
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_worker_niceness": "0",  # or any other process, Ray's own too, would starve the workers
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def private_environment() -> Iterator[str]:
    """For the start of a Ray of our own. Without this file in the HOME yielded, it asks cloud metadata addresses."""
    parent = None if len(gettempdir()) <= LONGEST_TEMP else "/tmp"
    with TemporaryDirectory(prefix="tidewise", dir=parent, ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        changes = {**QUIET, "HOME": home, "RAY_TMPDIR": home, "TIDEWISE_HOME": str(Path.home()), **_token_environment()}
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            keep_ray_on_loopback()
            yield home
        finally:
            for name in changes:
                os.environ.pop(name, None)
            os.environ.update(before)


def _token_environment() -> dict[str, str]:
    """Whoever can call a Ray can run code in it, and on loopback that is every user of this machine."""
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _token()}


@cache
def _token() -> str:
    """One for the whole process, and the user's own if there is one, since Ray keeps the first that it reads."""
    file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray/auth_token")
    own = os.environ.get("RAY_AUTH_TOKEN") or (file.read_text() if file.is_file() else "")
    return own.strip() or secrets.token_hex(32)


@contextmanager
def connected(address: str | None, trust_network: bool = False) -> Iterator[Any]:
    """Yield the `ray` module. A connection that is open already is used, and left open."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        check_cluster(trust_network)
        yield sys.modules["ray"]
        return
    if address not in (None, "auto", "local") and not trust_network:  # before Ray's token is sent there
        _require_this_machine(str(address).rpartition("//")[2].rsplit(":", 1)[0].strip("[]"))
    with ExitStack() as stack:
        private: dict[str, Any] = {}
        if address is None:
            private = {"num_cpus": PRIVATE_CPUS, "object_store_memory": OBJECT_STORE_BYTES, "include_dashboard": False}
            stack.enter_context(private_environment())
        import ray

        on_term = signal.getsignal(signal.SIGTERM)
        stack.callback(ray.shutdown)
        ray.init(address or "local", logging_level=logging.ERROR, **private)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_term)  # Ray takes it over
        at_home()
        check_cluster(trust_network)
        yield ray


def check_cluster(trust_network: bool) -> None:
    """Neither Gloo nor a shard encrypts, and Gloo lets anyone in. So by default a job stays on one machine."""
    if not trust_network:
        for host in {node["NodeManagerAddress"] for node in sys.modules["ray"].nodes() if node["Alive"]}:
            _require_this_machine(host)


def node_address(trust_network: bool = False) -> str:
    """Where a worker or a shard listens. It checks the cluster again, since nodes may have joined."""
    check_cluster(trust_network)
    return str(sys.modules["ray"].util.get_node_ip_address()) if trust_network else LOOPBACK


def _require_this_machine(host: str) -> None:
    if not is_this_machine(host):
        raise InputError(f"the Ray cluster has a node at {host}, which is not this machine, {UNTRUSTED}")


def at_home() -> None:
    """Once a private Ray has started, in its driver and its workers: give a user's code its real HOME back."""
    if "TIDEWISE_HOME" in os.environ:
        os.environ["HOME"] = os.environ["TIDEWISE_HOME"]


def results(ray: Any, calls: Sequence[Any], timeout_s: float | None = None) -> list[Any]:
    """Raises what the remote code raised, or OSError if Ray failed."""
    try:
        return list(ray.get(list(calls), timeout=timeout_s))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.GetTimeoutError as error:
        raise TimeoutError(f"the Ray cluster found no room for the job in {timeout_s:g} s") from error
    except ray.exceptions.RayError as error:
        raise ChildProcessError(f"a worker or a shard died: {str(error).splitlines()[0]}") from error
