"""The process that sees one attempt through. It needs no scheduler to heed a notice, or to keep the result."""

import math
import os
import resource
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from tidewise.fleet import files
from tidewise.fleet.harvest.isolation import Surroundings
from tidewise.fleet.harvest.process_tree import HELD, PASSED_ON, ProcessTree

LAUNCH, PULSE, LEAVE, KILL = "launch.json", "pulse.json", "leave", "kill"
TICK_S, PULSE_S = 0.1, 1.0


def run(attempt: Path, node: Path, lifeline: int | None) -> None:
    """Once `lifeline` closes, the node has lost its cluster and the job may be started elsewhere, so it is killed."""
    launch = files.read(attempt / LAUNCH)
    (attempt / LAUNCH).unlink()
    try:
        os.chdir(launch["folder"])
    except OSError as error:
        print(f"tidewise: cannot work in {launch['folder']}: {error.strerror}", file=sys.stderr)
        return files.write(attempt / PULSE, status=126, ended_s=time.time())
    os.environ.clear()
    os.environ.update(launch["environment"])
    signal.pthread_sigmask(signal.SIG_BLOCK, HELD)
    job, until_s = ProcessTree(launch["command"], Surroundings(), launch["grace_s"]), launch["until_s"]
    told, killed, signalled, kill_s, pulse_s = "", False, False, math.inf, 0.0
    try:
        while (status := job.status()) is None:
            now_s = time.monotonic()
            causes = {
                "its node was given notice": signalled or files.under_notice(node),
                "its pool's window closes": time.time() >= until_s,
                "it was told to leave": (attempt / LEAVE).exists(),
            }
            if not told and (told := next(filter(causes.get, causes), "")):
                job.survey()
                job.tell(signal.SIGTERM)
                kill_s = now_s + launch["grace_s"]
            fenced = (attempt / KILL).exists() or (lifeline is not None and select.select([lifeline], [], [], 0)[0])
            if fenced or now_s >= kill_s:
                told, killed = told or "its node lost the cluster", True
                job.kill()
            if now_s >= pulse_s:
                job.survey()
                pulse_s = now_s + PULSE_S
                with suppress(OSError):  # a full disk is no reason to end the job
                    files.write(attempt / PULSE, durable=False, cpu_s=job.cpu_s())
            received = signal.sigtimedwait(HELD, TICK_S)
            signalled |= received is not None and received.si_signo in PASSED_ON
    finally:
        job.close()
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    return files.write(attempt / PULSE, cpu_s=cpu_s, status=status, told=told, killed=killed, ended_s=time.time())


if __name__ == "__main__":
    _, attempt, node, *descriptors = sys.argv  # the attempt's lock, and perhaps the lifeline
    for each in descriptors:
        os.set_inheritable(int(each), False)
    run(Path(attempt), Path(node), int(descriptors[1]) if descriptors[1:] else None)
