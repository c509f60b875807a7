"""One bucket of an object store, through Arrow's file systems. Every call is tried again while the store is away."""

import os
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from tidewise._errors import InputError
from tidewise.contracts.durable import DISK_ERRORS

Result = TypeVar("Result")

PATIENCE_S, FIRST_WAIT_S, LONGEST_WAIT_S = 120.0, 0.25, 8.0
REQUEST_S = 30.0  # without a byte
CHUNK_BYTES = 2**23
REFUSED = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|PERMISSION_DENIED")


class Version(NamedTuple):
    size: int
    changed_ns: int


class Bucket:
    """Keys are relative to it."""

    def __init__(self, scheme: str, name: str) -> None:
        self._url = f"{scheme}://{name}"
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self._system, self._base = self._trying("open", "", lambda: _file_system(scheme, name, endpoint))

    def check(self) -> None:
        if self._trying("open", "", lambda: self._system.get_file_info(self._base)).type.name == "NotFound":
            raise InputError(f"there is no bucket {self._url}")

    def listing(self, key: str, deep: bool = True) -> dict[str, Version]:
        """The object of that key, or those in the folder of that name."""
        from pyarrow.fs import FileSelector

        def infos() -> list[Any]:
            own = self._system.get_file_info(self._path(key))
            return [own] if own.is_file else self._system.get_file_info(FileSelector(self._path(key), True, deep))

        found = {each.path[len(self._base) + 1 :]: each for each in self._trying("list", key, infos) if each.is_file}
        inside = (name for name in found if ".." not in PurePosixPath(name).parts and not name.startswith("/"))
        return {name: Version(found[name].size, found[name].mtime_ns) for name in inside}

    def download(self, key: str, file: Path) -> bool:
        """False if the object has gone. Arrow reads in ranges, so one that is replaced meanwhile is read again."""

        def opened() -> Any:
            try:
                return self._system.open_input_stream(self._path(key), compression=None)
            except FileNotFoundError:
                return None

        def copy() -> bool:
            if (source := opened()) is None:
                return False
            with source, file.open("wb") as target:
                tag = _etag(source)
                while data := source.read(CHUNK_BYTES):
                    target.write(data)
            if (again := opened()) is None:
                return False
            with again:
                if _etag(again) != tag:
                    raise OSError("it keeps changing")
            return True

        return self._trying("read", key, copy)

    def upload(self, file: Path, key: str) -> None:
        """Nobody sees a part of it. Arrow's own `copy_files` would not tell of a part that failed to arrive."""
        import pyarrow as pa

        def copy() -> None:
            with pa.memory_map(str(file)) as source:
                data = source.read_buffer()
                with self._system.open_output_stream(self._path(key), compression=None) as target:
                    target.write(data)

        with ThreadPoolExecutor(1) as thread:  # Arrow commits a stream that Ctrl-C leaves early, so none may reach it
            self._trying("write", key, lambda: thread.submit(copy).result())

    def remove(self, key: str) -> None:
        """Arrow marks the folder that it leaves empty, so that mark goes too."""

        def delete() -> None:
            if self._system.get_file_info(self._path(key)).is_file:
                self._system.delete_file(self._path(key))

        self._trying("remove", key, delete)
        if (folder := key.rpartition("/")[0]) and not self.listing(folder):
            self._trying("remove", folder, lambda: self._system.delete_dir(self._path(folder)))

    def _path(self, key: str) -> str:
        return f"{self._base}/{key}" if key else self._base

    def _trying(self, verb: str, key: str, call: Callable[[], Result]) -> Result:
        end_s, wait_s = None, FIRST_WAIT_S
        while True:
            try:
                return call()
            except OSError as error:
                fault = f"cannot {verb} {self._url}/{key}: {error}"
                if error.errno in DISK_ERRORS:
                    raise
                if REFUSED.search(str(error)):
                    raise InputError(f"{fault}. Check the bucket's name and your credentials") from error
                end_s = end_s or time.monotonic() + PATIENCE_S
                if time.monotonic() + wait_s > end_s:
                    raise OSError(fault) from error
            time.sleep(wait_s)
            wait_s = min(2 * wait_s, LONGEST_WAIT_S)


def _etag(stream: Any) -> bytes | None:
    return next((value for name, value in stream.metadata().items() if name.lower() == "etag"), None)


@cache
def _file_system(scheme: str, name: str, endpoint: str | None) -> tuple[Any, str]:
    from pyarrow import fs

    if scheme == "s3" and endpoint:
        region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
        return fs.S3FileSystem(endpoint_override=endpoint, region=region, request_timeout=REQUEST_S), name
    system, base = fs.FileSystem.from_uri(f"{scheme}://{name}")
    return system, base.rstrip("/")
