"""A search service that outlives a surge. Run it with `uvicorn examples.service:app`, or `fastapi run`."""

import numpy as np
from fastapi import FastAPI
from prometheus_client import make_asgi_app

from tidewise import Agent

agent = Agent("ranker", target_ms=100)
depth = agent.knob("depth", tiers=[25, 50, 100, 200, 400, 800], gains=[0.55, 0.68, 0.79, 0.88, 0.95, 1.0])

ITEMS = np.random.default_rng(0).normal(size=(800, 400))
app = FastAPI()
app.add_middleware(agent.asgi)
app.mount("/metrics", make_asgi_app())


@app.get("/search")
async def search(worth: float = 1.0):
    with depth.choose(value=worth) as n:
        scores = np.sin(ITEMS[:n]).sum(axis=1)  # stands in for a model
    return {"best": int(scores.argmax()), "depth": n}
