"""SeaweedFS on loopback as an S3 store, behind a relay that can cut its connections."""

import json
import os
import select
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pyarrow import fs

KEY, SECRET, START_S = "tidewise", "only-for-tests", 120


class Relay(socketserver.ThreadingTCPServer):
    """`fault` sees each chunk on its way, and which way that is, and returns True to cut the connection there."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Passing)
        self.port, self.fault = port, None


class _Passing(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as store:
            for each in (store, self.request):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([store, self.request], [], [])[0]:
                    chunk, fault = source.recv(2**16), self.server.fault
                    if not chunk or (fault and fault(chunk, "down" if source is store else "up")):
                        return
                    (self.request if source is store else store).sendall(chunk)


def environment(port):
    """With these a client has no reason to ask any other address, for credentials or for a region."""
    credentials = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_EC2_METADATA_DISABLED": "true"}
    url = f"http://127.0.0.1:{port}"
    return credentials | {"AWS_REGION": "us-east-1", "AWS_ENDPOINT_URL": url, "AWS_ENDPOINT_URL_S3": url}


@contextmanager
def seaweed(weed):
    """Yields the relay, and a file system that reaches the store directly. It sets the environment for the relay."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        identity = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        with ExitStack() as held:
            ports = {
                name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names
            }
        flags = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -s3 -s3.config=s3.json -s3.port.iceberg=0 -master.telemetry=false"
        flags += " -dir=. -master.peers=none -master.volumeSizeLimitMB=64 -volume.max=200 -volume.minFreeSpace=0"
        command = [weed, "server", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
        server = stack.enter_context(
            subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        )
        stack.callback(server.kill)
        relay = stack.enter_context(Relay(ports["s3.port"]))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        changes = environment(relay.server_address[1])
        stack.callback(os.environ.update, {name: os.environ[name] for name in changes if name in os.environ})
        stack.callback(lambda: [os.environ.pop(name, None) for name in changes])
        os.environ.update(changes)
        options = {"access_key": KEY, "secret_key": SECRET, "region": "us-east-1", "allow_bucket_creation": True}
        direct = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{ports['s3.port']}", **options)
        _await_writing(direct, server)
        yield relay, direct


def _await_writing(direct, server):
    end_s = time.monotonic() + START_S
    while True:
        try:
            direct.create_dir("shop")
            with direct.open_output_stream("shop/ready") as file:
                file.write(b"yes")
            return
        except OSError:
            if server.poll() is not None or time.monotonic() > end_s:
                raise
            time.sleep(0.2)
