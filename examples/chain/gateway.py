"""The entry of a chain: FastAPI, calling recall over gRPC and then rank over HTTP, within one target.

Start recall.py and rank.py first, then: uvicorn examples.chain.gateway:app --workers 2
"""

import json
import os
from contextlib import asynccontextmanager

import grpc
import httpx
from fastapi import FastAPI, Request

from tidewise import Agent

TARGET_MS = float(os.environ.get("TARGET_MS", 100))
agent = Agent("gateway", TARGET_MS, scenarios={"ads": {"floor": 0.4}, "feed": {"target_ms": 1.5 * TARGET_MS}})


@asynccontextmanager
async def clients(_):
    interceptors = [agent.grpc_client("recall", aio=True)]
    async with (
        grpc.aio.insecure_channel(os.environ.get("RECALL", "127.0.0.1:8001"), interceptors=interceptors) as channel,
        httpx.AsyncClient(
            base_url=os.environ.get("RANK", "http://127.0.0.1:8002"), transport=agent.httpx("rank")
        ) as rank,
    ):
        yield {"recall": channel.unary_unary("/shop.Recall/Find"), "rank": rank}


app = FastAPI(lifespan=clients)
app.add_middleware(agent.asgi)


@app.get("/slate")
async def slate(request: Request, scenario: str = "ads", worth: float = 1.0, history: int = 20):
    agent.tag(scenario=scenario if scenario in ("ads", "feed") else "feed", value=worth)
    found = json.loads(await request.state.recall(json.dumps({"history": history}).encode()))
    ranked = await request.state.rank.post("/rank", json=found["items"])
    return {"recall_left_ms": found["left_ms"], "found": len(found["items"]), **ranked.raise_for_status().json()}


@app.get("/healthz")
async def healthz():
    return "ok"
