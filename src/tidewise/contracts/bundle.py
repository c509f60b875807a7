"""The bundle: a folder with everything that the ranking service loads. Nothing in it is pickled."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, Field, PositiveInt

from tidewise._errors import InputError
from tidewise.contracts.durable import checked, commit, digest, naming
from tidewise.contracts.stored import Name, read_json

MANIFEST = "manifest.json"
ARRAYS = "arrays.safetensors"
COARSE = "coarse"
TOWERS = "towers"  # a folder with the retrieval model's checkpoint, which serving does not need
MAX_MANIFEST_BYTES = 2**20


class Tiers(NamedTuple):
    """One tier of each of the service's knobs."""

    depth: int  # items retrieved
    fine: int  # of those, how many a fine model scores
    model: str  # which one

    def __str__(self) -> str:
        return f"{self.depth},{self.fine},{self.model}"


class Manifest(BaseModel, frozen=True):
    format: Literal["tidewise.bundle"] = "tidewise.bundle"
    version: Literal[1] = 1
    depth: tuple[PositiveInt, ...] = Field(min_length=1)
    fine: tuple[PositiveInt, ...] = Field(min_length=1)
    model: tuple[Name, ...] = Field(min_length=1)
    shown: PositiveInt
    last_week: int
    """The last week of purchases that training saw."""
    files: dict[Name, str] = {}
    """Each file's SHA-256."""

    @property
    def lowest(self) -> Tiers:
        return Tiers(self.depth[0], self.fine[0], self.model[0])

    @property
    def top(self) -> Tiers:
        return Tiers(self.depth[-1], self.fine[-1], self.model[-1])

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Refuses a bundle with a file that is missing or has changed."""
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. `tidewise train` makes one")
        manifest = read_json(cls, folder / MANIFEST, MAX_MANIFEST_BYTES)
        for name in (ARRAYS, *map(model_file, (COARSE, *manifest.model)), *map(curves_file, Tiers._fields)):
            checked(folder / name, manifest.files.get(name))
        return manifest


def model_file(name: str) -> str:
    return f"{name}.onnx"


def curves_file(knob: str) -> str:
    return f"{knob}.curves.json"


@contextmanager
def writing_bundle(folder: Path, manifest: Manifest) -> Iterator[Path]:
    """Yield a draft folder to fill. It becomes `folder`, which must not exist, once the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".draft") as scratch, naming(folder):
        draft = Path(scratch, "bundle")
        draft.mkdir()
        yield draft
        (draft / MANIFEST).unlink(missing_ok=True)
        files = {file.name: digest(file) for file in sorted(draft.iterdir()) if file.is_file()}
        (draft / MANIFEST).write_text(manifest.model_copy(update={"files": files}).model_dump_json(indent=2))
        commit(draft, folder)
