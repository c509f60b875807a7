"""A mirror's path spells out the URL that it stands for, so any process that is handed one can find the store."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from tidewise._errors import InputError
from tidewise.contracts.durable import cache_folder

SCHEMES = "s3|gs|abfs|abfss"
URL = re.compile(rf"({SCHEMES}):/([^/]+)(?:/(.*))?", re.DOTALL)  # a Path has made one slash of the two
MIRROR = re.compile(rf"(.*/tidewise/stores/(?:read|written)/({SCHEMES})/([^/]+))(?:/(.*))?", re.DOTALL)

Role = Literal["read", "written"]
"""A command that serves a model must not share a mirror with one that is training it."""


class Place(NamedTuple):
    root: Path  # the bucket's mirror
    scheme: str
    bucket: str
    key: str


def is_url(path: Path) -> bool:
    return bool(URL.fullmatch(path.as_posix()))


def mirror_of(url: Path, role: Role) -> Path:
    found = URL.fullmatch(url.as_posix())
    assert found
    if ".." in url.parts or "?" in found[2] or ":" in found[2]:
        raise InputError(
            f"expected a URL such as {found[1]}://bucket/folder; credentials and endpoints go in the environment"
        )
    return _mirrors() / role / found[1] / found[2] / (found[3] or "")


def place_of(path: Path) -> Place | None:
    """None for a path that is no mirror's."""
    found = MIRROR.fullmatch(path.as_posix())
    return Place(Path(found[1]), found[2], found[3], found[4] or "") if found else None


def with_urls(text: str) -> str:
    """For a message: each mirror's path as the URL that the user gave."""
    if "/tidewise/stores/" not in text:
        return text
    return re.sub(rf"{re.escape(_mirrors().as_posix())}/(?:read|written)/({SCHEMES})/", r"\1://", text)


def _mirrors() -> Path:
    return (cache_folder() / "stores").absolute()
