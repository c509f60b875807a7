"""A checkpoint: a folder from which training goes on, with any number of workers and shards. Nothing is pickled."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel

from tidewise._errors import InputError
from tidewise.contracts import durable
from tidewise.contracts.position import Position as Position
from tidewise.contracts.spec import Spec
from tidewise.contracts.stored import Name, read_json

FOLDER, MANIFEST, DENSE, DRAFT = "checkpoints", "checkpoint.json", "dense.safetensors", ".draft"
MAX_MANIFEST_BYTES = 2**28


class Course(BaseModel):
    """How training has gone so far."""

    epochs: int = 0  # finished
    steps: int = 0
    rows: int = 0
    seconds: float = 0.0
    waiting_s: float = 0.0  # for data
    table_s: float = 0.0  # in pulls and pushes
    reducing_s: float = 0.0  # in all-reduce, which includes waiting for slower workers
    training_loss: list[tuple[int, float]] = []  # by rows learned; each batch is scored before it is learned
    validation_loss: list[tuple[int, float]] = []
    best: Name | None = None  # the checkpoint with the lowest validation loss


class Checkpoint(BaseModel, frozen=True):
    format: Literal["tidewise.checkpoint"] = "tidewise.checkpoint"
    version: Literal[1, 2] = 2
    """In version 1 the position has no parts, and its marks have no checksums."""
    model: str
    settings: dict[str, Any]
    spec: Spec
    findings: tuple[str, ...] = ()
    """What inferring the spec showed of the log, for the report."""
    holdout: float = 0.0
    position: Position = Position()
    course: Course = Course()
    files: dict[Name, str] = {}
    """Each file's SHA-256."""

    @classmethod
    def load(cls, folder: Path, verify: bool = True) -> Self:
        checkpoint = read_json(cls, folder / MANIFEST, MAX_MANIFEST_BYTES)
        for name, expected in checkpoint.files.items() if verify else ():
            durable.checked(folder / name, expected)
        return checkpoint

    def commit(self, draft: Path, folder: Path) -> None:
        """Until the rename, which is last, no reader sees any of it."""
        files = {file.name: durable.digest(file) for file in sorted(draft.iterdir())}
        (draft / MANIFEST).write_text(self.model_copy(update={"files": files}).model_dump_json(), encoding="utf-8")
        durable.commit(draft, folder)


def table_file(shard: int) -> str:
    return f"table-{shard}.safetensors"


def table_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("table-*.safetensors"))


def checkpoints(out: Path) -> list[Path]:
    """Oldest first."""
    return [folder for folder in _numbered(out) if (folder / MANIFEST).exists()]


def _numbered(out: Path) -> list[Path]:
    return sorted((out / FOLDER).glob("[0-9]" * 8))


def numbered(out: Path, number: int) -> Path:
    return out / FOLDER / f"{number:08d}"


def next_folder(out: Path) -> Path:
    return numbered(out, max((int(folder.name) for folder in _numbered(out)), default=0) + 1)


def new_draft(out: Path, generation: int = 0) -> Path:
    """Empty, even if a save was cut short. A worker of an earlier generation, were it to wake, cannot touch it."""
    drop_drafts(out, generation)
    (draft := out / FOLDER / f"{DRAFT}-{generation:08d}").mkdir(parents=True)
    return draft


def drop_drafts(out: Path, up_to: int = 10**8 - 1) -> None:
    for draft in sorted((out / FOLDER).glob(f"{DRAFT}*")):
        if draft.name <= f"{DRAFT}-{up_to:08d}":
            with suppress(OSError):  # renamed first, so that nobody commits what is left of it
                shutil.rmtree(draft.rename(out / FOLDER / DRAFT))


def prune(out: Path, kept: Collection[str | None]) -> None:
    """Nothing newer than what is kept goes, in case the caller is a worker that the job has left behind."""
    newest = out / FOLDER / max(filter(None, kept))
    for folder in checkpoints(out):
        if folder < newest and folder.name not in kept:
            remove(folder)


def files_of(folder: Path) -> list[Path]:
    """What Tidewise wrote in a checkpoint, with the manifest last. Nothing, if it cannot be told to be one."""
    try:
        names = [*Checkpoint.load(folder, verify=False).files, MANIFEST]
    except InputError:
        return []
    return [folder / name for name in names if (folder / name).is_file()]


def remove(folder: Path) -> None:
    with suppress(OSError):  # a file of the user's keeps the folder there
        for file in files_of(folder):
            file.unlink(missing_ok=True)
        folder.rmdir()


def remove_all(out: Path) -> None:
    drop_drafts(out)
    for folder in checkpoints(out):
        remove(folder)
    with suppress(OSError):
        (out / FOLDER).rmdir()
