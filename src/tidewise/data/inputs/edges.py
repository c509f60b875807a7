"""An edge list: a log with two columns of nodes, or the bare pairs in which graphs are usually published."""

import csv
import gzip
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from tidewise._errors import InputError
from tidewise.contracts.position import Mark
from tidewise.data.files.layout import Layout, first_lines
from tidewise.data.stream.blocks import Block, Source
from tidewise.data.stream.cutting import Cutter
from tidewise.data.stream.log import BLOCK_ROWS, Log

ENDS = (
    ("src", "dst"),
    ("source", "target"),
    ("source", "destination"),
    ("from", "to"),
    ("src_id", "dst_id"),
    ("source_id", "target_id"),
    ("from_id", "to_id"),
)
NODES = ("node", "node_id", "id", "name", "item", "item_id", "product", "product_id")
WEIGHT = "weight"
BARE_NAMES = ("src", "dst", WEIGHT)


def edge_blocks(file: Path, hints: Sequence[str]) -> Iterator[Block]:
    """`hints` are names that its header may have, besides the usual ones."""
    names = [*hints, *(name for pair in ENDS for name in pair), WEIGHT]
    layout = _plain_layout(file, names)
    if layout is None:
        yield from filter(None, Log(file, names, partly=True).blocks())
        return
    cutter = Cutter(Source(file, layout), Mark())
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            while not cutter.ended:
                if len(block := cutter.next(stream.readinto, BLOCK_ROWS, whole=True)):
                    yield block
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {file}: {error}") from error


def _plain_layout(file: Path, names: Sequence[str]) -> Layout | None:
    """Of a file that has no header, or spaces between its columns, or comments on top. Else None."""
    with file.open("rb") as stream:
        if stream.read(4) == b"PAR1":
            return None
    lines = first_lines(file)
    filled = [(above, line.strip()) for above, line in enumerate(lines) if line.strip()[:1] not in ("", "#", "%")]
    if not filled or filled[0][1].startswith("{"):
        return None
    (above, first), (_, last) = filled[0], filled[-1]
    separator = next((mark for mark in "\t,;|" if mark in last), " ")
    cells = [cell.strip() for cell in next(csv.reader([first[:10_000]], delimiter=separator, skipinitialspace=True))]
    if len(cells) < 2:
        return None
    if all(cell.lstrip("-").isdecimal() for cell in cells[:2]) and not set(cells) & set(names):
        if len(cells) > len(BARE_NAMES):
            raise InputError(f"{file} has {len(cells)} columns and no header; add one that names src and dst")
        return Layout("csv", BARE_NAMES[: len(cells)], separator, above)
    commented = any(line.strip() for line in lines[:above])
    return Layout("csv", cells, separator, above + 1) if separator == " " or commented else None
