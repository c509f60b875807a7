"""The ranking service's routes, with one knob whose tiers are whole settings of the funnel."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from tidewise._errors import InputError
from tidewise.agent.adapters.asgi import App
from tidewise.agent.agent import Agent
from tidewise.agent.knob import Knob, refit
from tidewise.contracts.bundle import Manifest, Tiers
from tidewise.contracts.duplicates import ItemGroups
from tidewise.serve.pipeline import Pipeline
from tidewise.serve.swapping import Swapping
from tidewise.serve.switch import Switch

LIKE_K = re.compile(r"[a-z]{1,2}|top.?[kn]?|k[^a-z].*|.*[^a-z]k|limit|count|size|num.*", re.IGNORECASE)
"""Names that a caller who meant `k` might use. Any other parameter is harmless."""


class Recommender(Swapping[Pipeline]):
    """A new bundle brings its curves to the `knob`, so it must have the same settings."""

    def __init__(self, folder: Path, say: Callable[[str], None], duplicates: Path | None = None) -> None:
        self.knob: Knob[str] | None = None
        self._duplicates = ItemGroups(duplicates) if duplicates else None
        super().__init__(folder, say)

    def _load(self, earlier: Pipeline | None) -> Pipeline:
        folder = self._folder.resolve()  # a link may be moved on meanwhile
        manifest = Manifest.load(folder)
        if earlier and manifest == earlier.manifest:
            return earlier
        if earlier and (manifest.grid, manifest.settings) != (earlier.manifest.grid, earlier.manifest.settings):
            raise InputError(f"{self._folder} has other tiers; restart the service to change those")
        pipeline = Pipeline(folder, earlier, self._duplicates, manifest)
        for model in manifest.model:  # the first calls allocate; let no request pay for that
            pipeline.rank(0, manifest.top._replace(model=model))
        if self.knob:
            refit(self.knob, manifest.curves(folder))
        return pipeline


def priced_service(current: Recommender, target_ms: float, keep: float = 1.0) -> App:
    agent, manifest = Agent("ranker", target_ms=target_ms, keep=keep), current.model.manifest
    settings = {str(tiers): tiers for tiers in manifest.settings}
    current.knob = knob = agent.knob("setting", settings, curves=manifest.curves(current.model.folder))

    async def rank(pipeline: Pipeline, user_id: int) -> dict[str, Any]:
        with knob.choose(group=user_id) as name:
            reply = _ranked(pipeline, user_id, settings[name])
        reply["price"] = agent.price
        return reply

    return agent.asgi(_routes(current, rank))


def fixed_service(current: Recommender, tiers: Tiers, switch: tuple[Tiers, int] | None = None) -> App:
    """The same service with no agent in it. `switch` is a cheaper setting, for above a number in flight."""
    counter = switch and Switch(tiers, *switch)

    async def rank(pipeline: Pipeline, user_id: int) -> dict[str, Any]:
        return await counter.run(partial(_ranked, pipeline, user_id)) if counter else _ranked(pipeline, user_id, tiers)

    return _routes(current, rank)


def _ranked(pipeline: Pipeline, user_id: int, tiers: Tiers) -> dict[str, Any]:
    began_s = time.thread_time()
    items, (depth, fine, model) = pipeline.rank(user_id, tiers), tiers
    cpu_ms = round(1000 * (time.thread_time() - began_s), 3)
    return {"items": items, "depth": depth, "fine": fine, "model": model, "price": 0.0, "cpu_ms": cpu_ms}


def parse_switch(text: str, manifest: Manifest) -> tuple[Tiers, int]:
    limit, _, tiers = text.partition(":")
    if not re.fullmatch("[1-9][0-9]{0,8}", limit):
        raise InputError(f"--above is {text!r}; expected a number in flight and a setting, such as 4:{manifest.lowest}")
    return parse_tiers(tiers, manifest, "--above"), int(limit)


def parse_tiers(text: str, manifest: Manifest, flag: str = "--fixed") -> Tiers:
    try:
        depth, fine, model = text.split(",")
        tiers = Tiers(int(depth), int(fine), model.strip())
        if 0 < tiers.fine <= tiers.depth and tiers.model in manifest.model:
            return tiers
    except ValueError:
        pass
    raise InputError(
        f"{flag} has {text!r}; expected DEPTH,FINE,MODEL such as {manifest.top}, "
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


def _routes(current: Recommender, rank: Callable[[Pipeline, int], Awaitable[dict[str, Any]]]) -> FastAPI:
    app = FastAPI(title="Tidewise ranking", docs_url=None, redoc_url=None, openapi_url=None, lifespan=current.watching)

    async def slate(request: Request) -> Response:
        """The items to show a user, best first, and the tiers that chose them."""
        pipeline = current.model
        try:
            user, k = _user_and_k(request.query_params, pipeline.manifest.shown)
        except InputError as error:
            return JSONResponse({"detail": str(error)}, 422)
        ranked = await rank(pipeline, user)
        return JSONResponse({**ranked, "items": ranked["items"][:k], "week": pipeline.manifest.last_week})

    app.add_route("/rank", slate)  # a plain route, since what lies outside the knobs cannot be traded

    @app.get("/healthz")
    async def healthz() -> dict[str, str | None]:
        return {"status": "ok", "refused": current.refused}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    return app
