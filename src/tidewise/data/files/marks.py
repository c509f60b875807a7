"""Knowing a file by its contents, so that renaming, compressing or replacing it neither repeats nor loses a row."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from tidewise.contracts.position import Mark

WINDOW = 4096  # bytes in a mark's head, and in its tail
READ_BYTES = 2**20
MAX_GONE = 1000  # marks kept of files that are not there, in case they come back
GONE = "/"  # begins the key of such a mark, as no file's name does
UNREADABLE = (OSError, EOFError, zlib.error)


class Checksums:
    """Of a stream's bytes so far."""

    def __init__(self, head: bytes = b"", tail: bytes = b"", checksum: int = 0) -> None:
        self._head, self._tail, self._checksum = head, tail, checksum

    @classmethod
    def at(cls, stream: io.BufferedIOBase, mark: Mark) -> "Checksums | None":
        """Moves the stream to the mark. None if the mark's head and tail are not those of this stream."""
        head = stream.read(min(mark.offset, WINDOW))
        if len(head) < min(mark.offset, WINDOW) or zlib.crc32(head) != mark.head:
            return None
        stream.seek(mark.offset - len(head))
        tail = stream.read(len(head))
        return cls(head, tail, mark.checksum) if len(tail) == len(head) and zlib.crc32(tail) == mark.tail else None

    def add(self, data: bytes | memoryview) -> None:
        self._head += data[: WINDOW - len(self._head)]
        self._tail = (self._tail + data[-WINDOW:])[-WINDOW:]
        self._checksum = zlib.crc32(data, self._checksum)

    def on(self, mark: Mark) -> Mark:
        sums = {"head": zlib.crc32(self._head), "tail": zlib.crc32(self._tail), "checksum": self._checksum}
        return mark.model_copy(update=sums)


def is_zipped(file: Path) -> bool:
    return file.suffix.lower() == ".gz"


def is_parquet(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(4) == b"PAR1"


@contextmanager
def unzipped(file: Path) -> Iterator[io.BufferedIOBase]:
    with gzip.open(file) if is_zipped(file) else file.open("rb") as stream:
        yield stream


def with_checksums(file: Path, mark: Mark) -> Mark | None:
    """The mark, with the checksums that this file gives it. None if the file is too short."""
    sums, left = Checksums(), mark.offset
    with unzipped(file) as stream:
        while left and (data := stream.read(min(left, READ_BYTES))):
            sums.add(data)
            left -= len(data)
    return None if left else sums.on(mark)


def head_of(file: Path) -> bytes:
    try:
        with unzipped(file) as stream:
            return stream.read(WINDOW)
    except UNREADABLE:  # whoever reads its rows will say why
        return b""


def begins(head: bytes, mark: Mark) -> bool:
    return zlib.crc32(head[: mark.offset]) == mark.head


def holds(file: Path, mark: Mark, thorough: bool) -> bool:
    """Whether the file has what was read up to the mark. Unless `thorough`, only the two ends of that are compared."""
    try:
        if not begins(head_of(file), mark):
            return False
        if thorough:
            return with_checksums(file, mark) == mark
        if is_zipped(file) and file.stat().st_size == mark.size:  # its tail is only reached by unzipping it all
            return True
        with unzipped(file) as stream:
            return Checksums.at(stream, mark) is not None
    except UNREADABLE:
        return False


def copies(file: Path, original: Path) -> bool:
    """Whether the file ends in what the original has at that place, as a whole or an unfinished copy would."""
    try:
        with file.open("rb") as one, original.open("rb") as other:
            start = max(one.seek(0, io.SEEK_END) - WINDOW, 0)
            one.seek(start)
            other.seek(start)
            return other.read(WINDOW).startswith(one.read(WINDOW))
    except OSError:
        return False


def matched(
    files: Mapping[str, Path], marks: Mapping[str, Mark], held: Callable[[Path, Mark], bool]
) -> dict[str, Mark]:
    """Each mark under the name that its file has now. A file that has kept its name has the first claim."""
    loose = {name: mark for name, mark in marks.items() if mark.rows}  # a header alone identifies nothing
    found = {name: loose.pop(name) for name, file in files.items() if name in loose and held(file, loose[name])}
    for name, file in files.items():
        if loose and name not in found:
            head = head_of(file)
            fitting = [key for key, mark in loose.items() if begins(head, mark) and held(file, mark)]
            if fitting:
                found[name] = loose.pop(max(fitting, key=lambda key: loose[key].offset))
    gone = sorted(loose, key=lambda key: not key.startswith(GONE))[-MAX_GONE:]
    return {f"{GONE}{loose[key].offset}-{loose[key].checksum}": loose[key] for key in gone} | found
