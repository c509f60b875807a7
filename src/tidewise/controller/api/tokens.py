"""The routes of tokens."""

import time
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tidewise.controller.access import Role
from tidewise.controller.api.parameters import Leader, Named

router = APIRouter(prefix="/api/v1/tokens", tags=["tokens"])


class Wanted(BaseModel):
    role: Role


class Rotation(BaseModel, extra="forbid"):
    grace_s: Annotated[float, Field(ge=0, le=366 * 86_400, strict=True)] = 3600
    created: Annotated[float | None, Field(description="As listed. If it is no longer so, the reply is 412.")] = None


class Listed(BaseModel):
    name: str
    role: Role
    created: float
    expires: float | None
    reported: Annotated[float | None, Field(description="When a service last used it, since the controller started.")]


class Issued(BaseModel):
    token: str


@router.get("")
async def listing(leader: Leader) -> list[Listed]:
    tokens = leader.access.listing(time.time())
    return [Listed(**vars(token), reported=leader.access.reported.get(token)) for token in tokens]


@router.post("/{name}")
async def create(name: Named, wanted: Wanted, leader: Leader) -> Issued:
    """Make a token, under a name that has none. The secret is shown only here."""
    return Issued(token=await leader.access.create(name, wanted.role, time.time()))


@router.post("/{name}/rotate")
async def rotate(name: Named, leader: Leader, rotation: Rotation | None = None) -> Issued:
    """A new secret for a token. Its earlier ones last `grace_s` longer."""
    rotation = rotation or Rotation()
    return Issued(token=await leader.access.rotate(name, rotation.grace_s, rotation.created, time.time()))


@router.delete("/{name}", status_code=204)
async def revoke(name: Named, leader: Leader) -> None:
    await leader.access.revoke(name, time.time())
