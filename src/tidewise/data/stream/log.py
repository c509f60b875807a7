"""A log of any size, read a block at a time: a file, a folder or a pattern, which may still be growing."""

import gzip
import io
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from tidewise._errors import InputError
from tidewise.contracts.position import Mark, Part
from tidewise.contracts.spec import Header
from tidewise.data.files import marks as identity
from tidewise.data.files.folders import data_files, folder_of, is_pattern, matching_files, partition_of
from tidewise.data.files.formats import layout_of
from tidewise.data.files.layout import Layout, first_lines
from tidewise.data.files.marks import GONE, Checksums, is_parquet, is_zipped
from tidewise.data.stream.blocks import Block, Source
from tidewise.data.stream.cutting import READ_BYTES, Cutter, Fill
from tidewise.data.stream.parquet import ParquetBlock, filled, leaves

BLOCK_ROWS = 2**17
PARQUET_BYTES = 2**25  # in a block, before they are written out as text, so that wide rows and vectors fit in memory
SETTLED_S = 2.0  # a gzip or Parquet file cannot be read in part, so a followed one must have been still for this long
STDIN = Path("-")

Listing = dict[Path, os.stat_result]


class ChangedError(InputError):
    """A file no longer holds the rows that were found in it."""

    @classmethod
    def of(cls, file: Path) -> "ChangedError":
        return cls(f"{file} was changed or removed while it was being read")


class Log:
    """`columns` are those that will be asked for, unless `partly`; they also show which line is the header.

    `header` names the columns of any file that has no such line.
    """

    def __init__(
        self,
        path: Path,
        columns: Sequence[str],
        partly: bool = False,
        growing: bool = False,
        header: Header | None = None,
    ) -> None:
        self.header = header
        self.path, self.columns, self.partly, self.growing = path, columns, partly, growing
        self._folder, self._is_pattern = folder_of(path), is_pattern(path)
        self._sources: dict[tuple[Path, int], Source] = {}
        self._verdicts: dict[tuple[Path, Mark], tuple[tuple[int, int, int], bool]] = {}
        self._spent = set[tuple[int, int, Mark]]()  # files that were zipped after they had been read to the end
        self.closed = False
        """No more will ever come."""

    def files(self) -> list[Path]:
        if self.path.is_dir():
            return data_files(self.path)
        if self._is_pattern:
            if not (files := matching_files(self.path)) and not self.growing:
                raise InputError(f"no file matches {self.path}")
            return files
        if not self.path.is_file():
            raise InputError(f"{self.path} is not a file" if self.path.exists() else f"{self.path} does not exist")
        return [self.path]

    def name_of(self, file: Path) -> str:
        """What a file's mark is kept under. It survives a move of the whole folder."""
        return file.relative_to(self._folder).as_posix()

    def blocks(self) -> Iterator[Block]:
        yield from self.unread({})[1]

    def unread(self, marks: Mapping[str, Mark]) -> tuple[dict[str, Mark], Iterator[Block]]:
        """The marks under the names that their files have now, and what lies past them."""
        listing, before, self._verdicts = self._listing(bool(marks)), self._verdicts, {}

        def held(file: Path, mark: Mark) -> bool:
            state = listing[file].st_ino, listing[file].st_size, listing[file].st_ctime_ns
            if (verdict := before.get((file, mark))) is None or verdict[0] != state:
                verdict = state, identity.holds(file, mark, thorough=not self.growing)
            self._verdicts[file, mark] = verdict
            return verdict[1]

        found = identity.matched({self.name_of(file): file for file in listing}, marks, held)
        wanted = {
            file: status
            for file, status in listing.items()
            if self.name_of(file) in found or self._is_new(file, status, found)
        }
        self._sources = {key: source for key, source in self._sources.items() if key[0] in wanted}
        return found, self._past(found, wanted)

    def parts(self, blocks: Iterable[Block]) -> tuple[Part, ...]:
        """Where those blocks of this log lie, a part for each file that has rows."""
        parts: dict[str, Part] = {}
        for block in blocks:
            name = self.name_of(block.source.path)
            parts[name] = Part(file=name, start=parts[name].start if name in parts else block.start, end=block.end)
        return tuple(part for part in parts.values() if part.rows)

    def blocks_of(self, part: Part) -> Iterator[Block]:
        """Exactly the part's rows, even if its file has since grown or been renamed."""
        file, reached = self._folder / part.file, part.start
        if not identity.holds(file, part.end, thorough=False):
            file = next((each for each in self._listing(True) if identity.holds(each, part.end, False)), file)
        with suppress(FileNotFoundError):
            for block in self._read(file, file.stat(), part.start, part.end):
                reached = block.end
                yield block
        if (reached.rows, reached.checksum) != (part.end.rows, part.end.checksum):
            raise ChangedError.of(file)

    def _listing(self, rotated: bool) -> Listing:
        """A followed file that was `rotated` lies beside its old name, as `log.csv.1` or `log-2026-01-31.csv`."""
        if self.growing and rotated and self._folder != self.path and not self._is_pattern:
            stem = self.path.name.partition(".")[0]
            files = sorted(file for file in self._folder.iterdir() if file.name.startswith(stem) and file.is_file())
        else:
            files = self.files()
        listing = {}
        for file in files:
            with suppress(FileNotFoundError):
                status = file.stat()
                if not (self.growing and _is_fresh(status) and (is_zipped(file) or is_parquet(file))):
                    listing[file] = status
        return listing

    def _is_new(self, file: Path, status: os.stat_result, marks: Mapping[str, Mark]) -> bool:
        """Not while it may be the copy that rotation makes of a file just before emptying it."""
        if self.path not in (file, self._folder) and not self._is_pattern:
            return False
        if not (self.growing and _is_fresh(status)):
            return True
        head = identity.head_of(file)
        alike = (name for name, mark in marks.items() if not name.startswith(GONE) and identity.begins(head, mark))
        return not any(identity.copies(file, self._folder / name) for name in alike)

    def _past(self, marks: Mapping[str, Mark], listing: Listing) -> Iterator[Block]:
        passed, total = 0, sum(status.st_size for status in listing.values())
        for file, status in listing.items():
            mark = marks.get(self.name_of(file), Mark())
            unread = status.st_size not in (0, mark.size) and (status.st_ino, status.st_size, mark) not in self._spent
            try:
                for block in self._read(file, status, mark) if unread else ():
                    block.done = (passed + block.done * status.st_size) / total
                    if is_zipped(file) and block.end.rows == mark.rows:
                        self._spent.add((status.st_ino, status.st_size, mark))
                    yield block
            except (InputError, FileNotFoundError) as error:
                if not isinstance(error, ChangedError) and _is_in_place(file, status):
                    raise
                if not self.growing:  # else it was rotated this moment, and the next look will find it
                    raise ChangedError.of(file) from error
            passed += status.st_size

    def _read(self, file: Path, status: os.stat_result, mark: Mark, until: Mark | None = None) -> Iterator[Block]:
        try:
            with file.open("rb") as raw:
                if os.fstat(raw.fileno()).st_ino != status.st_ino:
                    raise ChangedError.of(file)
                parquet = raw.read(4) == b"PAR1"
                raw.seek(0)
                yield from (self._parquet if parquet else self._text)(file, raw, status, mark, until)
        except FileNotFoundError:
            raise
        except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
            raise InputError(f"cannot read {file}: {error}") from error

    def _source(self, file: Path, layout: Layout) -> Source:
        """A folder above the log gives a column only if that is asked for: `lr=0.1/` is no partition."""
        above = partition_of(self._folder.absolute())
        partition = {name: cell for name, cell in above.items() if name.casefold() in self.columns}
        return Source(file, layout, partition=partition | partition_of(file.parent.relative_to(self._folder)))

    def _text(
        self, file: Path, raw: io.BufferedReader, status: os.stat_result, mark: Mark, until: Mark | None
    ) -> Iterator[Block]:
        whole, key = is_zipped(file) or not self.growing, (file, status.st_ino)
        if key not in self._sources or not mark.offset:
            lines = first_lines(file) if whole else [line for line in first_lines(file) if line.endswith("\n")]
            if not whole and not any(map(str.strip, lines)):
                return
            self._sources[key] = self._source(file, layout_of(file, self.columns, lines, self.header))
        with ExitStack() as stack:
            stream: io.BufferedIOBase = stack.enter_context(gzip.GzipFile(fileobj=raw)) if is_zipped(file) else raw
            if (sums := Checksums.at(stream, mark)) is None:
                raise ChangedError.of(file)
            cutter, fill = Cutter(self._sources[key], mark), _up_to(stream, until)

            def cut(start: Mark) -> Block:
                block = cutter.next(fill, BLOCK_ROWS, whole=whole or bool(until))
                sums.add(block.data.data)
                block.end = sums.on(block.end.model_copy(update={"size": status.st_size if cutter.ended else -1}))
                block.start, block.done = start, min(raw.tell() / max(status.st_size, 1), 1)
                return block

            # A thread cuts the next block while this one is used. Many callers want only the first, so not yet then.
            pool, first = stack.enter_context(ThreadPoolExecutor(1)), mark
            coming: Future[Block] | None = None
            while coming or not cutter.ended:
                block = coming.result() if coming else cut(mark)
                coming = pool.submit(cut, block.end) if whole and mark is not first and not cutter.ended else None
                mark = block.end
                if self.partly:
                    block.find_columns()
                yield block

    def _parquet(
        self, file: Path, raw: io.BufferedReader, status: os.stat_result, mark: Mark, until: Mark | None
    ) -> Iterator[Block]:
        from pyarrow import parquet

        if (whole := identity.with_checksums(file, Mark(offset=status.st_size))) is None:
            raise ChangedError.of(file)
        with parquet.ParquetFile(file, pre_buffer=False, buffer_size=READ_BYTES) as reader:
            columns, meta = leaves(reader.schema_arrow), reader.metadata
            twice = [name for name, count in Counter(reader.schema_arrow.names).items() if count > 1]
            source, total = self._source(file, Layout("parquet", [*columns, *twice])), meta.num_rows
            asked = (
                path[0] for name, path in columns.items() if self.partly or name.strip().casefold() in self.columns
            )
            sizes = [meta.row_group(at) for at in range(meta.num_row_groups)]
            starts = np.cumsum([0, *(group.num_rows for group in sizes)])
            first = int(starts.searchsorted(mark.rows, "right")) - 1  # earlier groups are not decoded
            most = min(BLOCK_ROWS, 1 + PARQUET_BYTES * total // (1 + sum(group.total_byte_size for group in sizes)))
            groups, names = list(range(first, len(sizes))), list(dict.fromkeys(asked))
            batches = reader.iter_batches(most, groups, names, use_threads=False) if groups else iter(())
            for batch in filled(batches, mark.rows - int(starts[first]), most):
                if (rows := min(mark.rows + len(batch), until.rows if until else total)) == mark.rows:
                    return
                end = whole.model_copy(update={"rows": rows, "size": status.st_size if rows == total else -1})
                yield ParquetBlock(source, mark, end, rows / total, batch=batch)
                mark = end


def _is_fresh(status: os.stat_result) -> bool:
    """By the time of its last change, since gzip gives its output the original's time of modification."""
    return abs(time.time() - status.st_ctime) < SETTLED_S


def _is_in_place(file: Path, status: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return file.stat().st_ino == status.st_ino
    return False


def _up_to(stream: io.BufferedIOBase, until: Mark | None) -> Fill:
    return lambda room: stream.readinto(room[: until.offset - stream.tell()] if until else room)
