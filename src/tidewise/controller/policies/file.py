"""Policies as a TOML file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tomli_w
from pydantic import Field, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.documents import MAX_BYTES, from_toml
from tidewise.contracts.policy import PATHS, Document, Kind, ModulePolicy, Name, ScenarioPolicy, UnitPolicy, explain
from tidewise.contracts.scenario import check_scenarios
from tidewise.controller.policies.text import comments, extract, nested

BASED_ON = "[based_on] # what each policy was when it was shown, so that applying this file undoes no later change\n"


class PolicyFile(Document, frozen=True):
    version: Literal[1] = 1
    based_on: dict[str, str] | None = None
    modules: dict[Name, ModulePolicy] = Field(default={})
    scenarios: dict[Name, ScenarioPolicy] = Field(default={})
    units: dict[Name, UnitPolicy] = Field(default={})


class Entry(NamedTuple):
    kind: Kind
    name: str
    policy: Document
    toml: str
    based_on: str | None
    """The digest of the policy that was shown: empty if there was none, and None in a file written by hand."""


def read_policies(path: Path) -> list[Entry]:
    try:
        text = _read(path)
        file = PolicyFile.model_validate(from_toml(text))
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
    texts, bases = extract(text, [(f"{kind}s", name) for kind, name, _ in policies]), file.based_on
    return [
        Entry(kind, name, policy, texts[f"{kind}s", name], None if bases is None else bases.get(f"{kind} {name}", ""))
        for kind, name, policy in policies
    ]


def _read(path: Path) -> str:
    """Once, since it may be a pipe."""
    try:
        with path.open("rb") as file:
            if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise InputError(f"it is larger than the limit of {MAX_BYTES:,} bytes")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError("it is not UTF-8, as TOML must be; save it as that") from error


def write_policies(listed: Mapping[Kind, Sequence[Mapping[str, Any]]]) -> str:
    """From the controller's listing of each kind."""
    policies = [(kind, each) for kind, some in listed.items() for each in some]
    bases = {f"{kind} {each['name']}": digest(each["policy"], each["toml"]) for kind, each in policies}
    tables = [nested(each["toml"], f"{kind}s", each["name"]) for kind, each in policies]
    return "\n".join(["version = 1\n", BASED_ON + tomli_w.dumps(bases), *tables])


def digest(policy: Mapping[str, Any] | None, toml: str) -> str:
    """Of a policy's settings and comments; empty for no policy."""
    content = json.dumps([policy, comments(toml)], sort_keys=True)
    return "" if policy is None else hashlib.sha256(content.encode()).hexdigest()[:16]
