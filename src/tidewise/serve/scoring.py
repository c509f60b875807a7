"""The routes that serve a trained model."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from starlette.requests import ClientDisconnect

from tidewise._errors import InputError
from tidewise.serve.batching import Batcher, FullError
from tidewise.serve.current import Current, Model
from tidewise.tables.blocks import read_json

MAX_BODY_BYTES, MAX_ROWS = 2**24, 10_000
SHAPE = 'expected JSON such as {"rows": [{"COLUMN": "VALUE"}]}'


def scoring_service(current: Current, target_ms: float) -> FastAPI:
    app = FastAPI(title="Tidewise scoring", docs_url=None, redoc_url=None, openapi_url=None, lifespan=current.watching)
    batcher, registry = Batcher(target_ms / 1000), CollectorRegistry()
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
        arrived_s, body = time.monotonic(), bytearray()
        try:
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    return reply(413, detail=f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
            model = current.model
            scores = await batcher.scores(model.scorer, model.tokens(_rows(body, model)), arrived_s)
        except InputError as error:
            return reply(422, detail=str(error).encode(errors="replace").decode())
        except FullError:
            return reply(503, detail="too many rows are waiting")
        except ClientDisconnect:
            return reply(400, detail="the body was cut short")
        latency.observe(time.monotonic() - arrived_s)
        return reply(200, scores=scores.tolist(), rows_learned=model.scorer.bundle.rows_learned)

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


def _rows(body: bytearray, model: Model) -> list[object]:
    """`shared` holds what all the rows have in common, such as the user's columns."""
    try:
        content = read_json(body.decode())
        rows, shared = content["rows"], content.get("shared", {})
        if not isinstance(rows, list):
            raise TypeError
        if len(rows) > MAX_ROWS:
            raise InputError(f"there are {len(rows):,} rows; the limit is {MAX_ROWS:,}")
        columns = model.parser.columns
        shared = {key: value for key, value in shared.items() if key.strip().casefold() in columns}
        rows = [shared | row for row in rows]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(SHAPE) from error
    if any(rows) and not any(key.strip().casefold() in columns for row in rows for key in row):
        raise InputError(f"the rows have none of the model's columns: {', '.join(columns[:30])}")
    return rows
