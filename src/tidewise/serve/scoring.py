"""The routes that serve a trained model."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.requests import ClientDisconnect

from tidewise._errors import InputError
from tidewise.contracts.spec import Spec
from tidewise.serve.batching import Batcher
from tidewise.serve.current import Current, Model
from tidewise.serve.request import ScoreRequest

Result = TypeVar("Result")

MAX_BODY_BYTES, BODY_S = 2**24, 60.0
INLINE_BYTES = 2**16  # a larger body is read in a thread, so that the event loop goes on
LARGE_BYTES = 2**20  # larger bodies take turns, since parsed JSON takes many times its size
MAX_WAITING_ROWS = 200_000
MAX_WAITING_BYTES = 2**26  # of large bodies, and as much again of the others, which so are never crowded out


class FullError(Exception):
    """More is waiting than could be answered in any useful time."""


class TooLargeError(Exception):
    """A body is longer than MAX_BODY_BYTES."""


class Limit:
    """On the sum of what the requests under way hold. Only the event loop uses it."""

    def __init__(self, most: int, unit: str) -> None:
        self._left, self._unit = most, unit

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes some more, or raises FullError. All is given back when the block ends."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            if amount > self._left:
                raise FullError(f"too many {self._unit} are waiting")
            self._left, held = self._left - amount, held + amount

        try:
            yield take
        finally:
            self._left += held


class Scoring:
    """A request is scored one part at a time, so that others get their turn between its parts."""

    def __init__(self, target_s: float) -> None:
        self._batcher, self._large = Batcher(target_s), asyncio.Lock()
        self._rows = Limit(MAX_WAITING_ROWS, "rows")
        self._bytes, self._large_bytes = Limit(MAX_WAITING_BYTES, "bytes"), Limit(MAX_WAITING_BYTES, "large bodies")

    async def scores(self, request: Request, model: Model, arrived_s: float) -> list[Any]:
        """Each row's score or, with several labels, its list of them."""
        with self._bytes.holding() as take, self._large_bytes.holding() as take_large, self._rows.holding() as admit:
            body, scores = await _body(request, take, take_large), list[Any]()
            call = asyncio.to_thread if len(body) > INLINE_BYTES else _inline
            async with self._large if len(body) > LARGE_BYTES else nullcontext():
                asked = await call(ScoreRequest, body, model)
                admit(asked.rows)
                parts = asked.parts()
                while len(scores) < asked.rows:
                    part = await call(parts.__next__)
                    scores += (await self._batcher.scores(model.scorer, part, arrived_s)).tolist()
        return scores


def scoring_service(current: Current, target_ms: float) -> FastAPI:
    app = FastAPI(title="Tidewise scoring", docs_url=None, redoc_url=None, openapi_url=None, lifespan=current.watching)
    scoring, registry = Scoring(target_ms / 1000), CollectorRegistry()
    replies = Counter("tidewise_score_requests", "Requests to /score", ["status"], registry=registry)
    latency = Histogram("tidewise_score_seconds", "Time to score a request", registry=registry)
    learned = Gauge("tidewise_model_rows_learned", "Rows that the served model has learned", registry=registry)
    learned.set_function(lambda: current.model.scorer.bundle.rows_learned)
    refused = Gauge("tidewise_model_refused", "1 while the folder holds a bundle that was refused", registry=registry)
    refused.set_function(lambda: current.refused is not None)

    def reply(status: int, **content: Any) -> Response:
        replies.labels(status).inc()
        return JSONResponse(content, status, {"Retry-After": "1"} if status == 503 else None)

    async def score(request: Request) -> Response:
        arrived_s, model = time.monotonic(), current.model
        try:
            scores = await scoring.scores(request, model, arrived_s)
        except InputError as error:
            return reply(422, detail=str(error).encode(errors="replace").decode())
        except TooLargeError:
            return reply(413, detail=f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
        except FullError as error:
            return reply(503, detail=str(error))
        except TimeoutError:
            return reply(408, detail=f"the body took longer than the limit of {BODY_S:g} s to arrive")
        except ClientDisconnect:
            return reply(400, detail="the body was cut short")
        latency.observe(time.monotonic() - arrived_s)
        return reply(200, **_by_label(scores, model.scorer.bundle.spec), rows_learned=model.scorer.bundle.rows_learned)

    app.add_route("/score", score, ["POST"])

    @app.get("/healthz")
    async def healthz() -> dict[str, Any]:
        scorer = current.model.scorer
        return {
            "status": "ok",
            "model": scorer.bundle.model,
            "rows_learned": scorer.bundle.rows_learned,
            "columns": scorer.bundle.spec.columns,
            "precision": "int8" if scorer.int8 else "float32",
            "provider": scorer.provider,
            "refused": current.refused,
        }

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _by_label(scores: list[Any], spec: Spec) -> dict[str, Any]:
    if not spec.more_labels:
        return {"scores": scores}
    labels = {name: [row[place] for row in scores] for place, name in enumerate(spec.score_names)}
    return {"scores": labels[spec.score_names[0]], "labels": labels}


async def _body(request: Request, take: Callable[[int], None], take_large: Callable[[int], None]) -> bytearray:
    body = bytearray()
    async with asyncio.timeout(BODY_S):
        async for piece in request.stream():
            if (size := len(body) + len(piece)) > MAX_BODY_BYTES:
                raise TooLargeError
            (take_large if size > LARGE_BYTES else take)(len(piece))
            body += piece
    return body


async def _inline(function: Callable[..., Result], /, *arguments: Any) -> Result:
    return function(*arguments)
