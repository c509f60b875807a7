"""Kernels that find records and cells in bytes. A worker finds every record, but splits only its own."""

import numpy as np

from tidewise._compiled import AHEAD, copy_bytes, inlined, kernel, prefetch
from tidewise.contracts.arrays import Array

TAB, NEWLINE, RETURN, SPACE, QUOTE, HASH = b'\t\n\r "#'
NO_SEPARATOR = 0


@kernel
def scan(
    data: Array, at: int, until: int, line: int, separator: int, ended: bool, records: Array, count: int
) -> tuple[int, int, int]:
    """Add each whole record's start, end and line to `records`, while it has room and one starts before `until`.

    Returns `at`, `line` and `count`. Blank records are left out. Without a separator so are comments, and
    quotes mean nothing.
    """
    size = len(data)
    while at < min(size, until) and count < len(records):
        end, lines, quoted = at, 1, False
        while True:
            while end < size and data[np.uint64(end)] > QUOTE:
                end += 1
            if end == size or (not quoted and data[end] in (NEWLINE, RETURN)):
                break
            lines += data[end] == NEWLINE
            if data[end] == QUOTE and separator != NO_SEPARATOR:
                if not quoted:
                    before = end - 1
                    while before >= at and data[before] == SPACE:
                        before -= 1
                    quoted = before < at or data[before] == separator
                elif end + 1 < size and data[end + 1] == QUOTE:
                    end += 1
                else:
                    quoted = False
            end += 1
        after = end + 1 + (end + 1 < size and data[end] == RETURN and data[end + 1] == NEWLINE)
        if quoted or (not ended and (end == size or (end + 1 == size and data[end] == RETURN))):
            break
        first = at
        while first < end and (data[first] in (SPACE, TAB, QUOTE) or data[first] == separator):
            first += 1
        if first < end and (separator != NO_SEPARATOR or data[first] != HASH):
            records[count, 0], records[count, 1], records[count, 2] = at, end, line
            count += 1
        at, line = min(after, size), line + lines
    return at, line, count


@kernel
def gather(data: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
    """The spans end to end, and where each begins, with the end of the last."""
    offsets = np.zeros(len(starts) + 1, np.int64)
    for i in range(len(starts)):
        offsets[i + 1] = offsets[i] + ends[i] - starts[i]
    out = np.empty(offsets[-1], np.uint8)
    for i in range(len(starts)):
        if i + AHEAD // 2 < len(starts):
            for ahead in range(starts[i + AHEAD // 2], ends[i + AHEAD // 2], 64):
                prefetch(data, ahead)
        copy_bytes(out, offsets[i], data, starts[i], ends[i] - starts[i])
    return out, offsets


@kernel
def split(
    data: Array, offsets: Array, separator: int, places: Array, named: int, starts: Array, ends: Array
) -> tuple[int, int]:
    """Find each record's cells, unquoting in place. The file's column c goes to `places[c]`, if that is not -1.

    Returns the first record that has not `named` cells, and how many it has, or 0 for a stray quote; else -1.
    """
    for row in range(len(offsets) - 1):
        at, end, column = offsets[row], offsets[row + 1], 0
        while at <= end:
            while at < end and data[np.uint64(at)] == SPACE:
                at += 1
            first = last = at
            if at < end and data[np.uint64(at)] == QUOTE:
                at += 1
                while at < end and (data[at] != QUOTE or (at + 1 < end and data[at + 1] == QUOTE)):
                    data[last] = data[at]
                    at, last = at + 1 + (data[last] == QUOTE), last + 1
                at += 1
                while at < end and data[at] == SPACE:
                    at += 1
                if at < end and data[at] != separator:
                    return row, 0
            else:
                while at < end and data[np.uint64(at)] != separator:
                    at += 1
                last = at
            if first < last and not (SPACE < data[np.uint64(first)] < 128 and SPACE < data[np.uint64(last - 1)] < 128):
                first, last = _trimmed(data, first, last)
            if column >= len(places) and first < last:
                return row, column + 1
            if column < len(places) and places[column] >= 0:
                starts[row, places[column]], ends[row, places[column]] = first, last
            at, column = at + 1, column + 1
        if column < named:
            return row, column
    return -1, 0


@kernel
def trim(data: Array, starts: Array, ends: Array) -> None:
    for row in range(starts.shape[0]):
        for column in range(starts.shape[1]):
            starts[row, column], ends[row, column] = _trimmed(data, starts[row, column], ends[row, column])


@inlined
def _trimmed(data: Array, first: int, last: int) -> tuple[int, int]:
    """Without spaces, tabs and no-break spaces at either end."""
    while first < last:
        if data[first] in (SPACE, TAB):
            first += 1
        elif data[last - 1] in (SPACE, TAB):
            last -= 1
        elif last - first > 1 and data[first] == 0xC2 and data[first + 1] == 0xA0:
            first += 2
        elif last - first > 1 and data[last - 2] == 0xC2 and data[last - 1] == 0xA0:
            last -= 2
        else:
            break
    return first, last
