"""Reading stored files, with errors that name the file."""

import codecs
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from tidewise._errors import InputError

Model = TypeVar("Model", bound=BaseModel)
Name = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
"""Of a file, and never a path that leads elsewhere."""


def read_json(model: type[Model], path: Path, max_bytes: int) -> Model:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes")
        return model.model_validate_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        if first["loc"] == ("version",):
            raise InputError(f"{path} has format version {first['input']!r}; upgrade Tidewise to open it") from error
        where = ".".join(map(str, first["loc"])) or "the file"
        kind = model.model_config.get("title") or model.__name__.lower()
        raise InputError(f"{path} is not a {kind} file: {where}: {first['msg']}") from error
