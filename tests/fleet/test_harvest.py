"""`tidewise harvest` on real processes. These check what it does; how well is for the benchmarks."""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import psutil
import pytest

from tests.agent.probes import eventually
from tidewise._cgroups import place_of
from tidewise.fleet.harvest import cgroups

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="harvest needs Linux")

SPIN = "while True: pass"
DOZE = "while True: __import__('time').sleep(0.05)"
ESCAPING = f"import os; os.fork() or (os.setsid(), os.fork() and os._exit(0), print(flush=True))\n{SPIN}"
NO_CGROUP = "from tidewise.fleet.harvest import cgroups; cgroups.make = lambda _: None; "


@contextmanager
def process(*command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as started:
        try:
            yield started
        finally:
            started.kill()


@pytest.fixture
def service():
    """On one core and in a session of its own. It spins from one line of input until it is ended."""
    code = f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); input()\n{SPIN}"
    with process(sys.executable, "-c", code, stdin=subprocess.PIPE, start_new_session=True) as started:
        yield started


@contextmanager
def harvesting(service, code, *flags, prelude=""):
    """Yields once the job has printed a line, with the job's processes."""
    main = prelude + "from tidewise.cli import main; main()"
    command = sys.executable, "-c", main, "harvest", "--protect", service.pid, *flags, "--", sys.executable, "-c", code
    with process(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as harvest:
        harvest.stdout.readline()
        yield harvest, psutil.Process(harvest.pid).children(recursive=True)[1:]


def states(processes):
    found = set()
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            found.add(each.status())
    return found - {psutil.STATUS_ZOMBIE}


class Agent(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f'tidewise_price{{pid="1"}} 0\ntidewise_price{{pid="2"}} {self.server.price}\n'.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def agent():
    with HTTPServer(("127.0.0.1", 0), Agent) as server:
        server.price, server.flags = 0, ("--agent", f"http://127.0.0.1:{server.server_port}", "--bid", 2)
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("script", "status"), [("cat; exit 7", 7), ("cat", 0), ("cat; kill -9 $$", 137)])
def test_input_output_and_status_pass_through(service, script, status):
    command = [sys.executable, "-m", "tidewise", "harvest", "--protect", str(service.pid), "--", "sh", "-c", script]
    ended = subprocess.run(command, input="rows", capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (status, "rows")
    assert "harvest: Isolation: " in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([2**22 + 1, "--", "true"], "no such process"),
        ([1, "--", "no-such-command"], "'no-such-command' was not found"),
        ([1, "--bid", 1, "--", "true"], "--bid needs --agent"),
        ([1, "--agent", "file:///x", "--", "true"], "expected a URL"),
        ([1, "--agent", "http://127.0.0.1:1", "--bid", "nan", "--", "true"], "--bid is nan"),
    ],
)
def test_bad_arguments_are_named(tidewise, arguments, message):
    status, _, err = tidewise("harvest", "--protect", *arguments)
    assert status == 2 and message in err


@pytest.mark.parametrize("prelude", ["", NO_CGROUP], ids=["best", "no cgroup"])
def test_a_child_that_starts_a_session_and_is_orphaned_still_gives_way(service, prelude):
    with harvesting(service, ESCAPING, prelude=prelude) as (harvest, job):
        eventually(lambda: all(os.sched_getscheduler(each.pid) == os.SCHED_IDLE for each in job if states([each])))
        if "autogroup" in harvest.stderr.readline():
            living = [each.pid for each in job if states([each])]
            eventually(lambda: all("nice 19" in Path(f"/proc/{pid}/autogroup").read_text() for pid in living))
        print(file=service.stdin, flush=True)
        eventually(lambda: states(job) == {psutil.STATUS_STOPPED})
        service.kill()
        eventually(lambda: states(job) == {psutil.STATUS_RUNNING})
        harvest.terminate()
        assert harvest.wait(60) == 128 + signal.SIGTERM
        assert len(job) >= 2 and not states(job)


def test_the_job_runs_only_under_its_bid_and_hears_a_signal_while_paused(service, agent):
    code = f"import signal, sys; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(9)); print(flush=True)\n{DOZE}"
    with harvesting(service, code, *agent.flags) as (harvest, job):
        for agent.price, paused in ((2, True), (1.9, False), ("NaN", True)):
            eventually(lambda paused=paused: (states(job) == {psutil.STATUS_STOPPED}) == paused)
        harvest.send_signal(signal.SIGUSR1)
        assert harvest.wait(60) == 9


@pytest.mark.parametrize("victim", ["harvest", "keeper"])
def test_nothing_is_left_stopped_when_harvest_is_killed(service, agent, victim):
    with harvesting(service, ESCAPING, *agent.flags) as (harvest, job):
        place, agent.price = place_of(job[0].pid, "cpu"), 5
        eventually(lambda: states(job) == {psutil.STATUS_STOPPED})
        (harvest if victim == "harvest" else psutil.Process(harvest.pid).children()[0]).kill()
        eventually(lambda: not states(job))
        eventually(lambda: not (place and "tidewise" in place.path.name and place.folder.exists()))


@pytest.mark.parametrize(("on_notice", "status"), [("lambda *_: sys.exit(3)", 3), ("signal.SIG_IGN", 137)])
def test_a_job_past_its_declared_memory_gets_notice_and_then_is_killed(service, on_notice, status):
    code = f"import signal, sys; signal.signal(15, {on_notice}); print(flush=True); kept = b'x' * 2**27\n{DOZE}"
    with harvesting(service, code, "--memory-mb", 64, "--grace", 20 if status == 3 else 1) as (harvest, _):
        assert harvest.wait(60) == status
        assert "Migrate: it holds more memory than it declared" in harvest.stderr.read()


def test_a_version_2_cgroup_goes_beside_the_services_branch_and_limits_are_read(tmp_path, monkeypatch):
    root, proc = tmp_path / "cgroup", tmp_path / "proc"
    files = {
        proc / "self/mountinfo": f"35 24 0:30 / {root} rw shared:9 - cgroup2 cgroup2 rw\n",
        proc / f"{os.getpid()}/cgroup": "0::/pod/batch\n",
        proc / "7/cgroup": "0::/pod/serving/main\n",
        root / "pod/memory.max": "1000",
        root / "pod/memory.current": "990",
        root / "pod/memory.stat": "inactive_file 60\nactive_file 30\n",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    mkdir = Path.mkdir
    monkeypatch.setattr(Path, "mkdir", lambda path: (mkdir(path), (path / "cpu.weight").touch()))  # as the kernel would
    assert cgroups.make(7, proc) == (root / f"pod/tidewise-{os.getpid()}", "cgroup v2 with cpu.weight=1")
    assert [limit.free() for limit in cgroups.memory_limits(7, proc)] == [pytest.approx(0.1)]


SAVING = f"""
import os, signal, sys, time
def save(*_):
    signal.signal(15, signal.SIG_DFL)  # a second notice would end it unsaved
    began_s = time.process_time()
    while time.process_time() < began_s + {{}}: pass
    print("saved", flush=True)
    os._exit(0)
signal.signal(15, save)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(flush=True)
{DOZE}
"""
ONE_CORE = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
NO_FAVOUR = "from tidewise.fleet.harvest.isolation import Isolation; Isolation.favour = lambda *_: None; "


@pytest.mark.parametrize(
    ("prelude", "save_s", "grace"),
    [("", 0.3, 10), (NO_CGROUP, 0.3, 10), (NO_FAVOUR, 0.01, 1)],
    ids=["best", "no cgroup", "priority cannot be raised"],
)
def test_a_job_saves_its_work_beside_a_service_that_fills_the_core(service, prelude, save_s, grace):
    flags = "--patience", 0, "--grace", grace
    with harvesting(service, SAVING.format(save_s), *flags, prelude=ONE_CORE + prelude) as (harvest, _):
        print(file=service.stdin, flush=True)
        assert (harvest.stdout.read(), harvest.wait(60)) == ("saved\n", 0)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("trap 'sleep 0.2 && echo trapped' TERM; JOB; true", "saved\ntrapped\n"),
        ("JOB; true", "saved\n"),
        ("trap 'exit 0' TERM; JOB & wait", "saved\n"),
        ("trap true TERM; (JOB; true) | tee /dev/null", "saved\n"),
    ],
)
def test_a_job_under_a_shell_is_told_once(service, script, said):
    script = script.replace("JOB", shlex.join([sys.executable, "-c", SAVING.format(0.2)]))
    command = sys.executable, "-m", "tidewise", "harvest", "--protect", service.pid, "--", "bash", "-c", script
    with process(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as harvest:
        harvest.stdout.readline()
        harvest.terminate()
        assert harvest.stdout.read() == said


SLOW_DEATH = """
import psutil
from tidewise.cli import main
exe, send, told = psutil.Process.exe, psutil.Process.send_signal, set()
psutil.Process.send_signal = lambda each, number: (number == 15 and told.add(each), send(each, number))
psutil.Process.exe = lambda each: "" if each in told and each.name() == each.parent().name() == "bash" else exe(each)
main()
"""


def test_a_filter_outlasts_a_job_whose_shell_is_slow_to_die(service):
    """A dying process has no program and still has its children, for long on a busy core. The subshell is kept so."""
    script = f"trap true TERM; (trap true TERM; {shlex.join([sys.executable, '-c', SAVING.format(0.5)])}; true) | cat"
    command = sys.executable, "-c", SLOW_DEATH, "harvest", "--protect", service.pid, "--", "bash", "-c", script
    with process(*command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as harvest:
        harvest.stdout.readline()
        harvest.terminate()
        assert harvest.stdout.read() == "saved\n"


@pytest.mark.parametrize(
    ("holding", "limit_mb", "status"),
    [
        ("kept = b'x' * 2**26; os.fork(); os.fork(); os.fork()", 200, 0),
        ("kept = mmap.mmap(-1, 2**27); [kept.write(b'x' * 2**20) for _ in range(2**7)]", 64, 128 + signal.SIGTERM),
    ],
    ids=["forks share", "shared map"],
)
def test_shared_memory_counts_once(service, holding, limit_mb, status):
    code = f"import mmap, os, time; print(flush=True); {holding}; time.sleep({60 if status else 2})"
    with harvesting(service, code, "--memory-mb", limit_mb) as (harvest, _):
        assert harvest.wait(120) == status
