"""Policies as TOML."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.policy import PATHS, Document, Kind, ModulePolicy, Name, ScenarioPolicy, UnitPolicy, explain
from tidewise.contracts.scenario import check_scenarios

MAX_BYTES = 2**22
MAX_DOTS = 200  # on one line; the parser's memory grows with the square of a dotted key's length


class PolicyFile(Document, frozen=True):
    version: Literal[1] = 1
    modules: dict[Name, ModulePolicy] = Field(default={})
    scenarios: dict[Name, ScenarioPolicy] = Field(default={})
    units: dict[Name, UnitPolicy] = Field(default={})


def read_policies(path: Path) -> list[tuple[Kind, str, Document]]:
    try:
        with path.open("rb") as handle:
            if len(content := handle.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        file = PolicyFile.model_validate(from_toml(content.decode("utf-8-sig")))
        check_scenarios(file.scenarios)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8, as TOML must be; save it as that") from error
    except ValidationError as error:
        stray = any(len(each["loc"]) == 1 and each["type"] == "extra_forbidden" for each in error.errors())
        hint = ". Settings go under [modules.NAME], [scenarios.NAME] or [units.NAME]" * stray
        raise InputError(f"{path}: {explain(error.errors())}{hint}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    policies = [(kind, name, policy) for kind in PATHS for name, policy in getattr(file, f"{kind}s").items()]
    if not policies:
        raise InputError(f"{path} holds no policy; expected a table such as [modules.ranker]")
    return policies


def from_toml(text: str) -> dict[str, Any]:
    if any(line.count(".") > MAX_DOTS for line in text.split("\n")):
        raise InputError(f"a line has over {MAX_DOTS} dots; if it is a long list, break it over several lines")
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"not valid TOML: {error}") from error
    except RecursionError as error:
        raise InputError("not a policy: it is nested too deeply") from error


def to_toml(plain: Mapping[str, Any]) -> str:
    return tomli_w.dumps(plain)
