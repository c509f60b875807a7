"""Which files in an output folder are Tidewise's to replace: those that it wrote, and that nobody has edited since."""

import os
from collections.abc import Callable, Iterable
from itertools import chain, count
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tidewise.contracts.durable import digest, replacing
from tidewise.contracts.stored import read_json

RECORD = ".written.json"
MAX_RECORD_BYTES = 2**31  # `images text` lists every crop


class Record(BaseModel):
    format: Literal["tidewise.written"] = "tidewise.written"
    version: Literal[1] = 1
    files: dict[str, list[str]] = {}
    """By its path in the folder, each file's SHA-256. It is noted ahead of the write, so the one before stays too."""


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder, self.recorded = folder, (folder / RECORD).exists()
        self._record = read_json(Record, folder / RECORD, MAX_RECORD_BYTES) if self.recorded else Record()

    def owns(self, name: str) -> bool:
        path = self.folder / name
        return name in self._record.files and path.is_file() and digest(path) in self._record.files[name]

    def own_files(self) -> list[str]:
        """Those that lie directly in the folder. A record is no authority over any other place."""
        return [name for name in self._record.files if Path(name).name == name and self.owns(name)]

    def may_write(self, name: str) -> bool:
        return not os.path.lexists(self.folder / name) or self.owns(name)

    def place_for(self, name: str) -> Path:
        """That name, or if somebody else's file has it, the first free one of `report.new.html` and so on."""
        return self.folder / next(filter(self.may_write, chain([name], other_names(name))))

    def write(self, name: str, write: Callable[[Path], object]) -> Path:
        """Have `write` fill a draft, and return where that went."""
        path = self.place_for(name)
        with replacing(path) as draft:
            write(draft)
            self.note({path.name: draft})
        return path

    def write_text(self, name: str, text: str) -> Path:
        return self.write(name, lambda draft: draft.write_text(text, encoding="utf-8"))

    def note(self, files: dict[str, Path], forget: Iterable[str] = ()) -> None:
        """Take these names as Tidewise's, for as long as they hold what those files now hold."""
        known = self._record.files
        for name, file in files.items():
            known[name] = [*known.get(name, [])[-1:], digest(file)]
        for name in forget:
            known.pop(name, None)
        with replacing(self.folder / RECORD) as draft:
            draft.write_text(self._record.model_dump_json(), encoding="utf-8")
        self.recorded = True

    def remove(self, name: str) -> None:
        if self.owns(name):
            (self.folder / name).unlink()


def other_names(name: str) -> Iterable[str]:
    stem, suffix = Path(name).stem, Path(name).suffix
    return (f"{stem}.new{number if number > 1 else ''}{suffix}" for number in count(1))
