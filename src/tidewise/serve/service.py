"""The ranking service's routes, with its three knobs."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tidewise._errors import InputError
from tidewise.agent.agent import Agent
from tidewise.agent.asgi import App
from tidewise.contracts.bundle import Manifest, Tiers, curves_file
from tidewise.serve.pipeline import Pipeline


def priced_service(pipeline: Pipeline, target_ms: float) -> App:
    agent = Agent("ranker", target_ms=target_ms)
    manifest, folder = pipeline.manifest, pipeline.folder
    depth_knob = agent.knob("depth", manifest.depth, curves=folder / curves_file("depth"))
    fine_knob = agent.knob("fine", manifest.fine, curves=folder / curves_file("fine"), within=depth_knob)
    model_knob = agent.knob("model", manifest.model, curves=folder / curves_file("model"))

    def rank(user_id: int) -> dict[str, Any]:
        user = pipeline.row_of(user_id)
        with depth_knob.choose(group=user_id) as depth:
            candidates = pipeline.retrieve(user, depth)
        with fine_knob.choose(group=user_id) as fine:
            candidates = candidates.take(slice(fine))
            with model_knob.choose(group=user_id, size=len(candidates.items)) as model:
                items = pipeline.slate(user, candidates, model)
        return {
            "items": items,
            "depth": depth,
            "fine": len(candidates.items),
            "model": model,
            "price": agent.price,
        }

    return agent.asgi(_routes(pipeline, rank))


def fixed_service(pipeline: Pipeline, tiers: Tiers) -> App:
    """The same service with no agent in it."""
    return _routes(pipeline, lambda user_id: {"items": pipeline.rank(user_id, tiers), **tiers._asdict(), "price": 0.0})


def parse_tiers(text: str, manifest: Manifest) -> Tiers:
    try:
        depth, fine, model = text.split(",")
        tiers = Tiers(int(depth), int(fine), model.strip())
        if 0 < tiers.fine <= tiers.depth and tiers.model in manifest.model:
            return tiers
    except ValueError:
        pass
    raise InputError(
        f"--fixed is {text!r}; expected DEPTH,FINE,MODEL such as {manifest.top}, "
        f"with FINE at most DEPTH and MODEL one of {', '.join(manifest.model)}"
    )


def _routes(pipeline: Pipeline, rank: Callable[[int], dict[str, Any]]) -> FastAPI:
    for model in pipeline.manifest.model:  # the first calls allocate; let no request pay for that
        pipeline.rank(0, pipeline.manifest.top._replace(model=model))
    app = FastAPI(title="Tidewise ranking", docs_url=None, redoc_url=None)

    @app.get("/rank")
    async def slate(user: int) -> Response:
        """The items to show a user, best first, and the tiers that chose them."""
        return JSONResponse(rank(user))

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return app
