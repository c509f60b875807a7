"""The engine as a service that spends by those curves: `DOCUMENTS=FOLDER uvicorn examples.search.service:app`."""

import os

from fastapi import FastAPI

from examples.search.engine import Engine
from tidewise import Agent, Curves

CURVES = os.environ.get("CURVES", "search-curves.json")

engine = Engine(os.environ["DOCUMENTS"])
agent = Agent("search", target_ms=float(os.environ.get("TARGET_MS", 2000)))
settings = agent.knob("setting", Curves(CURVES).tiers, curves=CURVES)
app = FastAPI()
app.add_middleware(agent.asgi)


@app.get("/search")
async def search(q: str):
    with settings.choose() as setting:
        return {"found": engine.search(q, **setting), **setting}


@app.get("/healthz")
async def healthz():
    return "ok"
