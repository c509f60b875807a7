"""The ranking service's routes, with its three knobs."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tidewise._errors import InputError
from tidewise.agent.adapters.asgi import App
from tidewise.agent.agent import Agent
from tidewise.agent.knob import Knob, refit
from tidewise.contracts.bundle import Manifest, Tiers, curves_file
from tidewise.contracts.duplicates import ItemGroups
from tidewise.serve.pipeline import Pipeline
from tidewise.serve.swapping import Swapping

LIKE_K = re.compile(r"[a-z]{1,2}|top.?[kn]?|k[^a-z].*|.*[^a-z]k|limit|count|size|num.*", re.IGNORECASE)
"""Names that a caller who meant `k` might use. Any other parameter is harmless."""


class Recommender(Swapping[Pipeline]):
    """A new bundle brings its curves to the `knobs`, so it must have the same tiers."""

    def __init__(self, folder: Path, say: Callable[[str], None], duplicates: Path | None = None) -> None:
        self.knobs: list[Knob[Any]] = []
        self._duplicates = ItemGroups(duplicates) if duplicates else None
        super().__init__(folder, say)

    def _load(self, earlier: Pipeline | None) -> Pipeline:
        folder = self._folder.resolve()  # a link may be moved on meanwhile
        manifest = Manifest.load(folder)
        if earlier and manifest == earlier.manifest:
            return earlier
        if earlier and any(getattr(manifest, knob) != getattr(earlier.manifest, knob) for knob in Tiers._fields):
            raise InputError(f"{self._folder} has other tiers; restart the service to change those")
        pipeline = Pipeline(folder, earlier, self._duplicates, manifest)
        for model in manifest.model:  # the first calls allocate; let no request pay for that
            pipeline.rank(0, manifest.top._replace(model=model))
        for knob in self.knobs:
            refit(knob, pipeline.folder / curves_file(knob.name))
        return pipeline


def priced_service(current: Recommender, target_ms: float) -> App:
    agent = Agent("ranker", target_ms=target_ms)
    manifest, folder = current.model.manifest, current.model.folder
    depth_knob = agent.knob("depth", manifest.depth, curves=folder / curves_file("depth"))
    fine_knob = agent.knob("fine", manifest.fine, curves=folder / curves_file("fine"), within=depth_knob)
    model_knob = agent.knob("model", manifest.model, curves=folder / curves_file("model"))
    current.knobs += [depth_knob, fine_knob, model_knob]

    def rank(pipeline: Pipeline, user_id: int) -> dict[str, Any]:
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

    return agent.asgi(_routes(current, rank))


def fixed_service(current: Recommender, tiers: Tiers) -> App:
    """The same service with no agent in it."""
    told = {**tiers._asdict(), "price": 0.0}
    return _routes(current, lambda pipeline, user_id: {"items": pipeline.rank(user_id, tiers), **told})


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


def _user_and_k(query: Mapping[str, str], shown: int) -> tuple[int, int]:
    unknown = [name[:60] for name in query if name not in ("user", "k")]
    if "user" not in query and unknown:
        raise InputError(f"the query has {unknown[0]!r} and no 'user'; expected ?user= and a whole number")
    if "k" not in query and (alike := next(filter(LIKE_K.fullmatch, unknown), None)):
        raise InputError(f"the query has {alike!r} and no 'k'; the number of items is ?k=, from 1 to {shown}")
    try:
        user = int(query.get("user", ""))
    except ValueError as error:
        raise InputError("expected ?user= and a whole number") from error
    k = query.get("k", str(shown))
    if not (re.fullmatch("[0-9]{1,9}", k) and 1 <= int(k) <= shown):
        raise InputError(f"k is {k[:60]!r}; expected a whole number from 1 to {shown}")
    return user, int(k)


def _routes(current: Recommender, rank: Callable[[Pipeline, int], dict[str, Any]]) -> FastAPI:
    app = FastAPI(title="Tidewise ranking", docs_url=None, redoc_url=None, openapi_url=None, lifespan=current.watching)

    async def slate(request: Request) -> Response:
        """The items to show a user, best first, and the tiers that chose them."""
        pipeline = current.model
        try:
            user, k = _user_and_k(request.query_params, pipeline.manifest.shown)
        except InputError as error:
            return JSONResponse({"detail": str(error)}, 422)
        ranked = rank(pipeline, user)
        return JSONResponse({**ranked, "items": ranked["items"][:k], "week": pipeline.manifest.last_week})

    app.add_route("/rank", slate)  # a plain route, since what lies outside the knobs cannot be traded

    @app.get("/healthz")
    async def healthz() -> dict[str, str | None]:
        return {"status": "ok", "refused": current.refused}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return app
