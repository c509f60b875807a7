"""A real `tidewise controller` for the benchmarks, and a client for it."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx

from testbed.rig import TOKEN
from tidewise.lab.servers import free_port

os.environ["TIDEWISE_TOKEN"] = TOKEN


@contextmanager
def controller(folder, *flags):
    """Yields its process, its URL and a client of its API. It ends by `kill -9`."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "tidewise", "controller", "--data", str(folder), "--port", str(port), *flags]
    api = httpx.Client(base_url=f"{url}/api/v1/", headers={"authorization": f"Bearer {TOKEN}"}, timeout=30)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, api:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    api.get("pin")
                    break
                time.sleep(0.02)
            yield process, url, api
        finally:
            process.kill()
