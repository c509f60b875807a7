import pytest

from tests.train.logs import clicks, write
from tidewise.train.job import Job
from tidewise.train.runners.fitting import fit


@pytest.fixture(scope="session")
def clicks_model(tmp_path_factory):
    """Of the columns site, device, slot, tags and price."""
    folder = tmp_path_factory.mktemp("clicks")
    fit(Job("lr", write(folder / "log.csv", clicks(600)), folder / "model", epochs=1, threads=1))
    return folder / "model"
