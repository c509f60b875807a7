"""Keeping a mirror and its store alike. Each function does nothing to a path that is no mirror's.

A store cannot rename a folder. So a manifest is copied after the files that it names and removed before them, and
whoever reads the store in between finds a whole checkpoint or model, or none.
"""

import filecmp
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from tidewise.contracts.durable import commit, replacing
from tidewise.contracts.output import RECORD
from tidewise.contracts.stores.bucket import Bucket, Version
from tidewise.contracts.stores.paths import Place, place_of

MANIFESTS = ("checkpoint.json", "manifest.json")
SETTLED_S = 3.0  # a store's times are whole seconds, so a newer object could change again and keep its version


class Copy(NamedTuple):
    """A file and its object when they were last alike."""

    local: Version
    stored: Version | None  # None if that would not show a later change


Index = dict[str, Copy]


def pull(path: Path, deep: bool = True) -> bool:
    """Make the file or folder what the store has, but for hidden files. Returns whether that changed it."""
    if not (place := place_of(path)):
        return False
    with _indexed(place) as index:
        bucket, changed = Bucket(place.scheme, place.bucket), False
        stored = {key: each for key, each in bucket.listing(place.key, deep).items() if _is_kept(key, place)}
        local, now_ns = _local(place, deep), time.time_ns()
        for key in _manifests_last(stored):
            if key not in local or index.get(key) != Copy(local[key], stored[key]):
                changed |= _download(bucket, key, file := place.root / key)
                if file.is_file():
                    settled = now_ns - stored[key].changed_ns > 1e9 * SETTLED_S or file.suffix == ".safetensors"
                    index[key] = Copy(_version(file), stored[key] if settled else None)
        for key in reversed(_manifests_last(local.keys() - stored.keys())):
            _unlink(place.root / key, path)
            changed = True
        for key in _under(index, place, deep) - stored.keys():
            del index[key]
    return changed


@contextmanager
def pushing(path: Path) -> Iterator[None]:
    """Store what the block, or anything before it, has changed in the file or folder. No pull comes between.

    An object is removed only if the mirror had it, so what others put in the store stays.
    """
    if not (place := place_of(path)):
        yield
        return
    with _indexed(place) as index:
        yield
        bucket, local = Bucket(place.scheme, place.bucket), _local(place, True)
        changed = [key for key in _manifests_last(local) if key not in index or index[key].local != local[key]]
        for key in changed:
            bucket.upload(place.root / key, key)
            index[key] = Copy(local[key], None)
        for key, version in bucket.listing(place.key).items() if changed else ():
            if key in changed and key.endswith(".safetensors"):  # large, and never written twice
                index[key] = Copy(local[key], version)
        for key in reversed(_manifests_last(_under(index, place, True) - local.keys())):
            bucket.remove(key)
            del index[key]


def push(path: Path) -> None:
    with pushing(path):
        pass


def hand_over(file: Path) -> None:
    """Move a file into the store, for a process on another machine to `collect`."""
    if place := place_of(file):
        Bucket(place.scheme, place.bucket).upload(file, place.key)
        file.unlink()


def collect(path: Path) -> None:
    """Move what was handed over, as this file or into this folder, out of the store."""
    if place := place_of(path):
        bucket = Bucket(place.scheme, place.bucket)
        for key in bucket.listing(place.key):
            _download(bucket, key, place.root / key)
            bucket.remove(key)


def discard(folder: Path, *beginnings: str) -> None:
    """Remove what was handed over and never collected: all of the folder, or the paths in it that begin so."""
    if place := place_of(folder):
        bucket = Bucket(place.scheme, place.bucket)
        for key in bucket.listing(place.key):
            if PurePosixPath(key).relative_to(place.key).as_posix().startswith(beginnings or ""):
                bucket.remove(key)


def make_room(folder: Path) -> None:
    """Make a mirror's folder, which another machine made only on its own disk."""
    if place := place_of(folder):
        _make_private(place)
        folder.mkdir(parents=True, exist_ok=True)


def _make_private(place: Place) -> None:
    """A bucket may hold what this machine's other users may not see."""
    for folder in reversed(place.root.parents[:3]):
        folder.mkdir(0o700, parents=True, exist_ok=True)


@contextmanager
def _indexed(place: Place) -> Iterator[Index]:
    from filelock import FileLock

    _make_private(place)
    file, adapter, index = place.root.with_name(f".{place.bucket}.json"), TypeAdapter(Index), Index()
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValidationError):  # without it, all is copied again
            index = adapter.validate_json(file.read_bytes())
        before = dict(index)
        try:
            yield index
        finally:
            if index != before:
                with replacing(file, durable=False) as draft:
                    draft.write_bytes(adapter.dump_json(index))


def _download(bucket: Bucket, key: str, file: Path) -> bool:
    """A file that would not change is left alone, since whoever watches it would load it again."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name:.50}.download")
    try:
        filecmp.clear_cache()
        if not bucket.download(key, draft) or (file.is_file() and filecmp.cmp(draft, file, shallow=False)):
            return False
        commit(draft, file)
        return True
    finally:
        draft.unlink(missing_ok=True)


def _local(place: Place, deep: bool) -> dict[str, Version]:
    path, found = place.root / place.key, {}
    for file in (path, *path.glob("**/*" if deep else "*")):
        with suppress(FileNotFoundError):
            if _is_kept(key := file.relative_to(place.root).as_posix(), place) and file.is_file():
                found[key] = _version(file)
    return found


def _under(index: Index, place: Place, deep: bool) -> set[str]:
    inside = (key for key in index if PurePosixPath(key).is_relative_to(place.key) and _is_kept(key, place))
    return {key for key in inside if deep or "/" not in key[len(place.key) + 1 :]}


def _is_kept(key: str, place: Place) -> bool:
    """Locks, drafts and a log's shuffled copy are hidden, and are each machine's own. RECORD is the model's."""
    return not any(name[0] == "." and name != RECORD for name in PurePosixPath(key).relative_to(place.key).parts)


def _manifests_last(keys: Iterable[str]) -> list[str]:
    """And among those the outermost last, which is the model's own."""
    return sorted(keys, key=lambda key: (PurePosixPath(key).name in MANIFESTS, -key.count("/"), key))


def _version(file: Path) -> Version:
    status = file.stat()
    return Version(status.st_size, status.st_mtime_ns)


def _unlink(file: Path, top: Path) -> None:
    file.unlink(missing_ok=True)
    with suppress(OSError):
        for folder in (each for each in file.parents if top in each.parents):
            folder.rmdir()
