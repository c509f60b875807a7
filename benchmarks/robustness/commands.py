"""Running `tidewise` under a cap on memory and time, and seeing what it leaves behind."""

import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CAP_BYTES = 4 * 2**30  # of each process's data
PATIENCE_S = 20  # after Ctrl-C
STARTING_S = 0.3  # of CPU; until the command has loaded, Ctrl-C is Python's to answer


class Ended(NamedTuple):
    status: int | None  # None if it ran out of time
    cpu_s: float
    megabytes: float
    error: str
    litter: list[str]  # processes, drafts and temporary files


def run(line, folder, limit_s, interrupt_s=None):
    """`line` is run in `folder`. With `interrupt_s`, its process group gets SIGINT then, as from a terminal."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (CAP_BYTES, CAP_BYTES))
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as errors:
        variables = {**os.environ, "TMPDIR": scratch, "TIDEWISE_TOKEN": "a-token-of-our-own"}
        variables |= {"TIDEWISE_CONTROLLER": "", "TIDEWISE_FLEET": str(folder / "fleet")}
        variables["TIDEWISE_FEDERATION_SECRET"] = "a-secret-that-only-these-parties-know"
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": errors, "process_group": 0}
        command = [sys.executable, "-m", "tidewise", *line.split()]
        process = subprocess.Popen(command, cwd=folder, env=variables, preexec_fn=cap, **options)
        end_s = time.monotonic() + (interrupt_s or limit_s)
        kilobytes, status_file = 0, Path(f"/proc/{process.pid}/status")  # the peak in `usage` would include ours
        while not (waited := os.wait4(process.pid, os.WNOHANG))[0]:
            if interrupt_s and sum(psutil.Process(process.pid).cpu_times()[:2]) < STARTING_S:
                end_s = time.monotonic() + interrupt_s
            if time.monotonic() > end_s:
                os.killpg(process.pid, signal.SIGINT if interrupt_s else signal.SIGKILL)
                end_s, interrupt_s = time.monotonic() + PATIENCE_S, None
            kilobytes = max([kilobytes, *map(int, re.findall(r"VmHWM:\s*(\d+)", status_file.read_text()))])
            time.sleep(0.05)
        process.returncode, usage = os.waitstatus_to_exitcode(waited[1]), waited[2]
        files = [each.name for each in (*Path(scratch).iterdir(), *folder.rglob(".*draft*"))]
        litter = _strays(scratch) + [name for name in files if not name.startswith("torchinductor")]  # PyTorch's cache
        errors.seek(0)
        status = None if process.returncode == -signal.SIGKILL else process.returncode
        return Ended(status, usage.ru_utime + usage.ru_stime, kilobytes / 1024, errors.read(), litter)


def _strays(scratch):
    """The command's own processes are known by the folder that only they were given."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(scratch):
                found.append(process)
    _, alive = psutil.wait_procs(found, timeout=8)  # a fleet's scheduler stays a moment after its last job
    names = []
    for process in alive:
        with suppress(psutil.Error):
            names.append(" ".join(process.cmdline())[:80])
            process.kill()
    return names
