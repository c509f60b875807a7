"""Ranking in Flask. Run it with `gunicorn examples.chain.rank:app -b 127.0.0.1:8002`; add `--threads 4` if you like."""

import os

import numpy as np
from flask import Flask, request

from tidewise import Agent

TARGET_MS = float(os.environ.get("TARGET_MS", 150))
agent = Agent("rank", TARGET_MS, trust=True, scenarios={"ads": {"floor": 0.4}})
coarse = agent.knob("coarse", tiers=[50, 100, 200, 400], gains=[0.8, 0.9, 0.96, 1.0])
fine = agent.knob("fine", tiers=[25, 50, 100, 200], gains=[0.6, 0.8, 0.93, 1.0], within=coarse)
FEATURES = np.random.default_rng(0).normal(size=(1000, 1000))

app = Flask(__name__)
app.wsgi_app = agent.wsgi(app.wsgi_app)


def best_first(items, width):
    return items[np.argsort(-np.sin(FEATURES[items, :width]).sum(axis=1))]  # stands in for a model


@app.post("/rank")
def rank():
    items, left_ms = np.array(request.get_json()), agent.left_ms
    with coarse.choose() as n:
        items = best_first(items[:n], 100)
    with fine.choose() as n:
        items = best_first(items[:n], 1000)
    return {"items": items[:10].tolist(), "ranked": len(items), "rank_left_ms": left_ms}


@app.get("/healthz")
def healthz():
    return "ok"
