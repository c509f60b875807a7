"""Policies as TOML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import Field, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.documents import read_toml
from tidewise.contracts.policy import PATHS, Document, Kind, ModulePolicy, Name, ScenarioPolicy, UnitPolicy, explain
from tidewise.contracts.scenario import check_scenarios


class PolicyFile(Document, frozen=True):
    version: Literal[1] = 1
    modules: dict[Name, ModulePolicy] = Field(default={})
    scenarios: dict[Name, ScenarioPolicy] = Field(default={})
    units: dict[Name, UnitPolicy] = Field(default={})


def read_policies(path: Path) -> list[tuple[Kind, str, Document]]:
    content = read_toml(path)
    try:
        file = PolicyFile.model_validate(content)
        check_scenarios(file.scenarios)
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


def to_toml(plain: Mapping[str, Any]) -> str:
    return tomli_w.dumps(plain)
