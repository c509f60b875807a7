"""The bundle: a folder with everything that the ranking service loads. Nothing in it is pickled."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, FiniteFloat, PositiveInt

from tidewise._errors import InputError
from tidewise.allocate.calibration import Calibration
from tidewise.contracts.curves import Curve, CurvesFile
from tidewise.contracts.durable import checked, commit, digest, naming
from tidewise.contracts.stored import Name, read_json

MANIFEST = "manifest.json"
ARRAYS = "arrays.safetensors"
CURVES = "curves.json"
COARSE = "coarse"
TOWERS = "towers"  # a folder with the retrieval model's checkpoint, which serving does not need
MAX_MANIFEST_BYTES = 2**20


class Tiers(NamedTuple):
    """A setting of the funnel."""

    depth: int  # items retrieved
    fine: int  # of those, how many a fine model scores
    model: str  # which one

    def __str__(self) -> str:
        return f"{self.depth},{self.fine},{self.model}"


class Manifest(BaseModel, frozen=True):
    format: Literal["tidewise.bundle"] = "tidewise.bundle"
    version: Literal[1, 2] = 2
    depth: tuple[PositiveInt, ...] = Field(min_length=1)
    fine: tuple[PositiveInt, ...] = Field(min_length=1)
    model: tuple[Name, ...] = Field(min_length=1)
    shown: PositiveInt
    last_week: int
    """The last week of purchases that training saw."""
    settings: tuple[Tiers, ...] = Field(default=(), max_length=256)
    """Of the grid, those that the service chooses from, cheapest first."""
    costs_ms: tuple[Annotated[FiniteFloat, Field(ge=0)], ...] = ()
    calibration: Calibration | None = None
    """From the revenue that the best ranker expects at those settings to what they earned."""
    files: dict[Name, str] = {}
    """Each file's SHA-256."""

    @property
    def lowest(self) -> Tiers:
        return Tiers(self.depth[0], self.fine[0], self.model[0])

    @property
    def top(self) -> Tiers:
        return Tiers(self.depth[-1], self.fine[-1], self.model[-1])

    @property
    def grid(self) -> list[Tiers]:
        every = product(self.model, self.depth, self.fine)
        return [Tiers(depth, fine, model) for model, depth, fine in every if fine <= depth]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Refuses a bundle with a file that is missing or has changed."""
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. `tidewise train` makes one")
        manifest = read_json(cls, folder / MANIFEST, MAX_MANIFEST_BYTES)
        curves = [f"{knob}.{CURVES}" for knob in Tiers._fields] if manifest.version == 1 else [CURVES]
        for name in (ARRAYS, *map(model_file, (COARSE, *manifest.model)), *curves):
            checked(folder / name, manifest.files.get(name))
        if manifest.version == 1:
            return manifest.model_copy(update={"settings": manifest._rising_together()})
        if not manifest.settings or not set(manifest.settings) <= set(manifest.grid):
            raise InputError(f"{folder / MANIFEST} lacks settings, or has one that is not of its tiers")
        return manifest

    def write(self, draft: Path) -> None:
        """Last, since it has the digests of the draft's other files."""
        files = {
            file.name: digest(file) for file in sorted(draft.iterdir()) if file.is_file() and file.name != MANIFEST
        }
        (draft / MANIFEST).write_text(self.model_copy(update={"files": files}).model_dump_json(indent=2))

    def curves(self, folder: Path) -> CurvesFile:
        """By user. Version 1 has a file for each part of a setting, taken with the other parts at their top."""
        if self.version > 1:
            return CurvesFile.load(folder / CURVES)
        parts = [CurvesFile.load(folder / f"{knob}.{CURVES}") for knob in Tiers._fields]

        def joint(user: str) -> Curve:
            own = [dict(zip(part.tiers, part.groups.get(user, part.overall).values, strict=True)) for part in parts]
            values = (min(part[str(tier)] for part, tier in zip(own, each, strict=True)) for each in self.settings)
            return Curve(values=tuple(values), costs=(0.0,) * len(self.settings))

        groups = {user: joint(user) for user in parts[0].groups}
        return CurvesFile(tiers=tuple(map(str, self.settings)), by=parts[0].by, overall=joint(""), groups=groups)

    def _rising_together(self) -> tuple[Tiers, ...]:
        """Version 1 names no settings."""
        pairs = zip(self.depth, self.fine[-len(self.depth) :], strict=False)
        cheap = [Tiers(depth, min(fine, depth), self.model[0]) for depth, fine in pairs]
        return tuple(dict.fromkeys([self.lowest, *cheap, self.top]))


def model_file(name: str) -> str:
    return f"{name}.onnx"


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a draft folder to fill. It becomes `folder`, which must not exist, once the block ends well."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=".draft") as scratch, naming(folder):
        draft = Path(scratch, "bundle")
        draft.mkdir()
        yield draft
        commit(draft, folder)
