"""Which of a folder's files are data."""

import re
from pathlib import Path

HIDDEN_OR_UNFINISHED = re.compile(r"^\.|\.(tmp|part|partial|crc|md)$", re.IGNORECASE)
NAMED_LIKE_DATA = re.compile(r"\.(csv|tsv|jsonl|ndjson|parquet|pq|libsvm|svm)(\.\d+)?(\.gz)?$", re.IGNORECASE)
EXPECTED = re.compile(r"^(\.|_SUCCESS$)|\.crc$")  # nobody takes these for data


def data_files(folder: Path) -> list[Path]:
    """In the order of their names."""
    return sorted(file for file in folder.rglob("*") if file.is_file() and _is_data(file.relative_to(folder)))


def passed_over(folder: Path) -> list[Path]:
    """The files that are not read, and that a user might think are. Links to folders are not followed."""
    return sorted(
        file
        for file in folder.rglob("*")
        if not any(map(EXPECTED.search, file.relative_to(folder).parts))
        and (not _is_data(file.relative_to(folder)) if file.is_file() else file.is_symlink())
    )


def _is_data(file: Path) -> bool:
    """Spark and Hadoop put an underscore before their own files, such as `_SUCCESS` and all of `_temporary`."""
    marked = file.parts[:-1] if NAMED_LIKE_DATA.search(file.name) else file.parts
    return not any(map(HIDDEN_OR_UNFINISHED.search, file.parts)) and not any(name[0] == "_" for name in marked)
