import shutil
from itertools import count
from types import SimpleNamespace

import pytest
from pyarrow import fs

from testbed.object_store import seaweed

NUMBERS = count()


@pytest.fixture(scope="session")
def server():
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS's weed on PATH")
    with seaweed(weed) as running:
        yield running


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    """An empty folder in a bucket. `move()` goes to another machine, which has an empty disk."""
    (relay, direct), top, machines = server, f"shop/{next(NUMBERS)}", count()

    def put(key, data):
        with direct.open_output_stream(f"{top}/{key}", compression=None) as file:
            file.write(data)

    def get(key):
        with direct.open_input_file(f"{top}/{key}") as file:
            return file.read()

    def keys(folder):
        found = direct.get_file_info(fs.FileSelector(f"{top}/{folder}", allow_not_found=True, recursive=True))
        return sorted(each.path.removeprefix(f"{top}/{folder}/") for each in found if each.is_file)

    def move():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"disk-{next(machines)}"))

    move()
    monkeypatch.chdir(tmp_path)
    yield SimpleNamespace(url=f"s3://{top}", put=put, get=get, keys=keys, move=move, relay=relay)
    relay.fault = None
