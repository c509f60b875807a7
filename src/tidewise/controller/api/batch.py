"""The routes by which batch work reaches the panel."""

import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic_core import to_json

from tidewise.contracts.bulletin import BULLETIN_PATH, Bulletin
from tidewise.controller.api.parameters import Leader

router = APIRouter(tags=["agents"])


@router.post(BULLETIN_PATH, status_code=204)
async def bulletin(bulletin: Bulletin, leader: Leader) -> None:
    """How a fleet's jobs, or the one under a harvest, are doing."""
    leader.batch.hear(bulletin, time.time())


@router.get("/api/panel/fleet", include_in_schema=False, response_model=dict[str, Any])
async def fleet(leader: Leader, module: Annotated[str | None, Query(max_length=200)] = None) -> Response:
    return Response(to_json(leader.batch.view(time.time(), module)), media_type="application/json")
