"""An edge list: a log with two columns of nodes, or one of the bare formats in which graphs are published."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from tidewise._errors import InputError
from tidewise.contracts.position import Mark
from tidewise.contracts.spec import Header
from tidewise.data.files.formats import is_header
from tidewise.data.files.layout import HEAD_LINES, Layout, cells_of, first_lines, open_text
from tidewise.data.files.marks import is_parquet, unzipped
from tidewise.data.stream.blocks import Block, Source, TextBlock, column_text
from tidewise.data.stream.cutting import Cutter
from tidewise.data.stream.log import BLOCK_ROWS, Log
from tidewise.data.stream.objects import NETWORKX

ENDS = (
    ("src", "dst"),
    ("source", "target"),
    ("source", "destination"),
    ("from", "to"),
    ("src_id", "dst_id"),
    ("source_id", "target_id"),
    ("from_id", "to_id"),
)
FROM = {"src", "source", "from", "start", "origin", "citing", "follower", "sender", "parent"}
TO = {"dst", "dest", "destination", "target", "tgt", "to", "end", "cited", "followee", "followed", "receiver", "child"}
OF_NODES = {"node", "vertex", "id", "user", "item", "product", "person", "friend", "page", "paper", "name", "left"}
NODES = ("node", "node_id", "id", "name", "item", "item_id", "product", "product_id")
WEIGHT = "weight"
BARE_NAMES = ("src", "dst", WEIGHT)
MATRIX_MARKET = "%%matrixmarket"


def edge_blocks(file: Path, hints: Sequence[str], header: Header | None = None) -> Iterator[Block]:
    """`hints` are names that its header may have, besides the usual ones."""
    names = [*hints, *(name for pair in ENDS for name in pair), WEIGHT]
    lines = [] if header or is_parquet(file) else first_lines(file)
    if lines and lines[0].casefold().startswith(MATRIX_MARKET):
        yield from _matrix(file, lines[0].casefold().split())
    elif layout := _plain_layout(file, lines, names):
        yield from _blocks(file, layout)
    else:
        yield from filter(None, Log(file, names, partly=True, header=header).blocks())


def directed(names: Sequence[str]) -> tuple[str, str] | None:
    """The source's and the target's columns, if their names say which is which, as `ToNodeId` does."""
    sources, targets = ([name for name in names if _words(name) & own] for own in (FROM, TO))
    return (sources[0], targets[0]) if len(sources) == len(targets) == 1 and sources != targets else None


def has_header(block: Block, ends: Sequence[str]) -> bool:
    """Beyond doubt. `ann,bob` could as well be the first edge."""
    if block.source.layout.kind != "csv" or any(_words(name) & (FROM | TO | OF_NODES) for name in ends):
        return True
    cells = block.cells(np.arange(min(len(block), HEAD_LINES)), [name.casefold() for name in ends])
    return bool(is_header(ends, list(zip(*(column_text(cells, end).to_pylist() for end in (0, 1)), strict=True))))


def _words(name: str) -> set[str]:
    return {word.casefold() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def _blocks(file: Path, layout: Layout) -> Iterator[TextBlock]:
    cutter = Cutter(Source(file, layout), Mark())
    try:
        with unzipped(file) as stream:
            while not cutter.ended:
                if len(block := cutter.next(stream.readinto, BLOCK_ROWS, whole=True)):
                    yield block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _matrix(file: Path, banner: list[str]) -> Iterator[Block]:
    """An entry leads from its row to its column. A symmetric matrix lists only one of each two."""
    if banner[1:3] != ["matrix", "coordinate"] or banner[3:4] == ["complex"] or len(banner) < 5:
        raise InputError(f"{file} is a Matrix Market file of another kind; expected real entries in coordinate format")
    with open_text(file) as text:
        filled = ((number, line) for number, line in enumerate(text, 1) if line.strip()[:1] not in ("", "%"))
        (above, size), (_, entry) = next(filled, (0, "")), next(filled, (0, ""))
    if not re.fullmatch(r"\s*\d+\s+\d+\s+\d+\s*", size):
        raise InputError(f"{file}, line {above}: expected the numbers of rows, columns and entries")
    rows, columns, expected = map(int, size.split())
    ends, weight = ("src", "dst") if rows == columns else ("user", "item"), [WEIGHT] * (banner[3] != "pattern")
    layout, found = Layout("csv", [*ends, *weight], "\t" if "\t" in entry else " ", above), 0
    mirror = Source(file, replace(layout, names=[*reversed(ends), *weight]))
    for block in _blocks(file, layout):
        found += len(block)
        yield block
        if banner[4] != "general":
            cells = block.cells(np.arange(len(block)), ends)
            apart = pc.not_equal(column_text(cells, 0), column_text(cells, 1)).to_numpy(zero_copy_only=False)
            if apart.any():
                yield replace(
                    block, source=mirror, records=block.records[apart], start=Mark(), end=Mark(rows=int(apart.sum()))
                )
    if found != expected:
        raise InputError(f"{file} has {found:,} entries, and its line {above} says {expected:,}; was it cut short?")


def _plain_layout(file: Path, lines: Sequence[str], names: Sequence[str]) -> Layout | None:
    """Of a file that has no header, or spaces between its columns, or comments on top. Else None."""
    filled = [(above, line.strip()) for above, line in enumerate(lines) if line.strip()[:1] not in ("", "#", "%")]
    if not filled or filled[0][1].startswith("{"):
        return None
    (above, first), (_, last) = filled[0], filled[-1]
    if NETWORKX.fullmatch(first):
        with open_text(file) as text:
            return Layout("networkx", BARE_NAMES[: 2 + any("'weight':" in line for line in text)])
    separator = next((mark for mark in ("\t", ",", ";", "|", "::") if mark in last), " ")
    cells = [cell.strip() for cell in cells_of(first[:10_000], separator)]
    if len(cells) < 2:
        return None
    if all(cell.lstrip("-").isdecimal() for cell in cells[:2]) and not set(cells) & set(names):
        if len(cells) > len(BARE_NAMES):
            raise InputError(f"{file} has {len(cells)} columns and no header; name them with --columns src,dst,...")
        return Layout("csv", BARE_NAMES[: len(cells)], separator, above)
    commented = any(line.strip() for line in lines[:above])
    return Layout("csv", cells, separator, above + 1) if separator == " " or commented else None
