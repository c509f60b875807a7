"""The routes of tokens."""

import time
from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel, Field

from tidewise.controller.access import Role, Token
from tidewise.controller.api.parameters import Leader, Named

router = APIRouter(prefix="/api/v1/tokens", tags=["tokens"])


class Wanted(BaseModel, extra="forbid"):
    role: Role
    grace_s: Annotated[float, Field(ge=0, le=366 * 86_400, strict=True)] = 3600


class Issued(BaseModel):
    token: str


@router.get("")
async def listing(leader: Leader) -> list[Token]:
    return leader.access.listing(time.time())


@router.post("/{name}")
async def issue(name: Named, wanted: Wanted, leader: Leader) -> Issued:
    """Make a token, or rotate one: the name's earlier secrets last `grace_s` longer. The secret is shown only here."""
    return Issued(token=await leader.access.issue(name, wanted.role, wanted.grace_s, time.time()))


@router.delete("/{name}", status_code=204)
async def revoke(name: Named, leader: Leader) -> None:
    await leader.access.revoke(name, time.time())
