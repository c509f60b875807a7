import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tidewise._errors import InputError
from tidewise.contracts.durable import commit, replacing
from tidewise.contracts.output import Output


@pytest.fixture
def synced(monkeypatch):
    """The path that each descriptor had when it was synced."""
    paths = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: paths.append(Path(f"/proc/self/fd/{descriptor}").readlink()))
    return paths


def test_a_file_is_synced_before_it_gets_its_name_and_its_folder_after(tmp_path, synced):
    with replacing(tmp_path / "a.json") as draft:
        draft.write_text("{}")
    assert synced == [draft, tmp_path] and list(tmp_path.iterdir()) == [tmp_path / "a.json"]


def test_all_of_a_folder_is_synced(tmp_path, synced):
    (file := tmp_path / "draft" / "inner" / "a").parent.mkdir(parents=True)
    file.touch()
    commit(tmp_path / "draft", tmp_path / "done")
    assert set(synced) == {file, *file.parents[:3]} and synced[-1] == tmp_path


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    (path := tmp_path / "scores.csv").write_text("before")
    with pytest.raises(OSError, match=r"No space.*scores\.csv") as raised, replacing(path):
        Path("/dev/full").write_text("after")
    assert raised.value.errno == errno.ENOSPC and path.read_text() == "before" and list(tmp_path.iterdir()) == [path]


def test_a_private_file_stays_private_and_a_link_a_link(tmp_path):
    (real := tmp_path / ("a" * 255)).touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with replacing(link) as draft:
        draft.write_text("new")
    assert link.is_symlink() and real.read_text() == "new" and real.stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not a regular file"), replacing(tmp_path / "pipe"):
        pass


TERMINATED = """
import os, pathlib, sys, time
from tidewise import cli
from tidewise.contracts.durable import replacing

@cli.app.command()
def slow(out: pathlib.Path):
    with replacing(out):
        os.kill(os.getpid(), 15)
        time.sleep(60)

cli.main()
"""


def test_a_command_that_is_terminated_leaves_no_draft(tmp_path):
    ended = subprocess.run([sys.executable, "-c", TERMINATED, "slow", tmp_path / "scores.csv"], capture_output=True)
    assert (ended.returncode, ended.stderr, list(tmp_path.iterdir())) == (-signal.SIGTERM, b"", [])


def test_a_stored_record_tells_its_own_files_from_edited_ones():
    assert Output(Path(__file__).parents[1] / "stored" / "written").own_files() == ["results.csv"]
