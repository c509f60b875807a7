"""The routes of policies. Modules, scenarios and control units each get the same set."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BaseModel, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.documents import from_toml
from tidewise.contracts.policy import KINDS, PATHS, Change, Kind, Pin, diff, explain
from tidewise.controller.api.parameters import LAST_VERSION, IfMatch, Leader, Named, Signed
from tidewise.controller.controller import Controller
from tidewise.controller.policies import EVERYTHING
from tidewise.controller.policy_file import to_toml
from tidewise.controller.refusal import RefusalError
from tidewise.controller.review import review, review_floors
from tidewise.controller.rollout import Pace, Progress

router = APIRouter(prefix="/api/v1")


class Written(BaseModel):
    version: int


class Current(Written):
    name: str
    policy: dict[str, Any] | None
    toml: str


class Difference(BaseModel):
    field: str
    before: Any
    after: Any


class Version(Written):
    policy: dict[str, Any] | None
    author: str
    reason: str
    time: float
    diff: list[Difference]


class Draft(BaseModel):
    toml: str


class Checked(Written):
    """`version` is the one that the diff starts from, to be sent as If-Match."""

    policy: dict[str, Any]
    changes: bool
    diff: list[Difference]
    warnings: list[str]


async def _pace(
    rollout: Annotated[bool, Query(description="Go to canaries first, and widen or roll back by itself.")] = False,
    step_s: Annotated[float, Query(ge=3, le=86_400, description="The least time at each share.")] = 60,
    max_value_loss: Annotated[float, Query(ge=0, le=1, description="The share of value that it may cost.")] = 0.02,
) -> Pace | None:
    return Pace(step_s=step_s, max_value_loss=max_value_loss) if rollout else None


async def _at_once(rollout: Annotated[bool, Query(include_in_schema=False)] = False) -> None:
    if rollout:
        raise InputError("only a module's policy can be rolled out gradually")


def _current(leader: Controller, kind: Kind, name: str) -> Current:
    head = leader.policies.head(kind, name)
    plain = head.policy.plain() if head.policy else None
    return Current(name=name, version=head.version, policy=plain, toml=to_toml(plain or {}))


def _differences(changes: list[Change]) -> list[Difference]:
    return [Difference(**change._asdict()) for change in changes]


def _written(version: int, response: Response) -> Written:
    response.headers["etag"] = f'"{version}"'
    return Written(version=version)


def _add_routes(kind: Kind, path: str) -> None:
    model, routes = KINDS[kind], APIRouter(prefix=f"/{path}", tags=[path])

    @routes.get("")
    async def listing(leader: Leader) -> list[Current]:
        return [_current(leader, kind, name) for name in leader.policies.live(kind)]

    @routes.get("/{name}")
    async def read(name: Named, leader: Leader, response: Response) -> Current:
        current = _current(leader, kind, name)
        if current.policy is None:
            raise RefusalError(404, f"{kind} {name!r} has no policy")
        _written(current.version, response)
        return current

    @routes.put("/{name}")
    async def write(
        name: Named,
        policy: model,  # type: ignore[valid-type]
        leader: Leader,
        signature: Signed,
        expected: IfMatch,
        pace: Annotated[Pace | None, Depends(_pace if kind == "module" else _at_once)],
        response: Response,
    ) -> Written:
        """The body is the whole policy. It becomes a new version."""
        review(leader, name, policy)
        review_floors(leader, name, policy)
        if pace and name in leader.modules and len(leader.modules[name].replicas) == 1:
            raise RefusalError(409, f"module {name!r} has one replica, and a canary needs another to be compared with")
        return _written(await leader.policies.put(kind, name, policy, signature, expected, pace), response)

    @routes.delete("/{name}")
    async def delete(name: Named, leader: Leader, signature: Signed, expected: IfMatch, response: Response) -> Written:
        """Adds a version with no policy. The earlier ones stay."""
        return _written(await leader.policies.put(kind, name, None, signature, expected), response)

    @routes.get("/{name}/versions")
    async def versions(
        name: Named,
        leader: Leader,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        before: Annotated[int, Query(ge=0, le=LAST_VERSION)] = LAST_VERSION,
    ) -> list[Version]:
        """Newest first."""
        rows = await leader.policies.versions(kind, name, limit + 1, before)
        earlier = [*(row["policy"] for row in rows[1:]), None]
        return [
            Version(**row, diff=_differences(diff(was, row["policy"])))
            for row, was in zip(rows[:limit], earlier, strict=False)
        ]

    @routes.post("/{name}/rollback")
    async def rollback(
        name: Named,
        leader: Leader,
        signature: Signed,
        expected: IfMatch,
        response: Response,
        to: Annotated[int | None, Query(ge=0, le=LAST_VERSION, description="Else the one in force before.")] = None,
    ) -> Written:
        """Adds a version that repeats an earlier one, and ends any rollout."""
        return _written(await leader.policies.roll_back(kind, name, to, signature, expected), response)

    @routes.post("/{name}/check")
    async def check(name: Named, draft: Draft, leader: Leader) -> Checked:
        """What writing this would change. Nothing is written."""
        try:
            policy = model.model_validate(from_toml(draft.toml))
        except ValidationError as error:
            raise InputError(explain(error.errors())) from error
        current, plain = _current(leader, kind, name), policy.plain()
        return Checked(
            version=current.version,
            policy=plain,
            changes=plain != current.policy,
            diff=_differences(diff(current.policy, plain)),
            warnings=review(leader, name, policy),
        )

    router.include_router(routes)


for each in PATHS.items():
    _add_routes(*each)


@router.get("/policies/{name}/rollout", tags=["policies"])
async def read_rollout(name: Named, leader: Leader) -> Progress:
    """The module's latest."""
    if name not in leader.policies.rollouts:
        raise RefusalError(404, f"module {name!r} has had no rollout")
    return leader.policies.rollouts[name]


@router.get("/pin", tags=["pin"])
async def read_pin(leader: Leader) -> Pin:
    return Pin(pinned=leader.policies.pinned)


@router.put("/pin", tags=["pin"])
async def write_pin(pin: Pin, leader: Leader, signature: Signed, response: Response) -> Written:
    """Pin every knob of every module to its safe tier, or release them all."""
    return _written(await leader.policies.put("pin", EVERYTHING, pin, signature), response)
