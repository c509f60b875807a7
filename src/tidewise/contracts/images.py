"""A trained image model: a manifest, and the ONNX graph that it names. Nothing in it is pickled."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Field, PositiveInt

from tidewise._errors import InputError
from tidewise.contracts import previous
from tidewise.contracts.bundle import MANIFEST, MAX_MANIFEST_BYTES
from tidewise.contracts.durable import replacing
from tidewise.contracts.model import File, model_files
from tidewise.contracts.stored import read_json

PICTURES = "pictures"
"""The input of every graph: uint8 RGB, of shape (batch, height, width, 3)."""
MIN_SIDE, MAX_SIDE = 32, 608


class _ImageModel(BaseModel, frozen=True):
    maker: ClassVar[str]
    format: str
    version: Literal[1] = 1
    graph: File
    side: Annotated[int, Field(ge=MIN_SIDE, le=MAX_SIDE)]
    """Of the input that it was trained on, in pixels."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} is not a model: it has no {MANIFEST}. `{cls.maker}` makes one")
        return read_json(cls, folder / MANIFEST, MAX_MANIFEST_BYTES)

    @classmethod
    def claim(cls, folder: Path) -> None:
        """Before training: the folder can be written, and no other kind of model would be lost."""
        if (folder / MANIFEST).exists():
            try:
                cls.load(folder)
            except InputError as error:
                raise InputError(f"{folder} holds something else, which would be lost; name another folder") from error
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {folder}: {error.strerror}") from error

    @classmethod
    def publish(cls, folder: Path, graph: bytes, **fields: object) -> Self:
        """Replacing the manifest swaps the whole model at once."""
        with previous.sole_writer(folder):
            previous.keep(folder)
            (draft := folder / ".draft.onnx").write_bytes(graph)
            model = cls.model_validate({"graph": File.adopt(draft, "graph"), **fields})
            with replacing(folder / MANIFEST) as draft:
                draft.write_text(model.model_dump_json(indent=1), encoding="utf-8")
            for file in model_files(folder):
                if file.name != model.graph.name:
                    file.unlink()
        return model


class TextModel(_ImageModel, frozen=True):
    """The graph gives `boxes` (batch, predictions, 4) in pixels, and `scores` (batch, predictions)."""

    maker = "tidewise images train text"
    format: Literal["tidewise.text"] = "tidewise.text"
    threshold: Annotated[float, Field(gt=0, lt=1)]
    two_sizes: bool = False
    """Whether tall text is looked for in a smaller copy of the picture."""


class SearchModel(_ImageModel, frozen=True):
    """The graph gives `descriptors` (batch, dim), of which any leading part is a descriptor too."""

    maker = "tidewise images train nextvlad"
    format: Literal["tidewise.search"] = "tidewise.search"
    pooling: str
    backbone: str
    dim: PositiveInt
