import gc
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tidewise.cli.terminal import needing, notes

BACKLOG = 4096


def serve(
    bundle: Annotated[Path, Argument(metavar="DIR", help="A bundle, such as tidewise-demo/bundle.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    target_ms: Annotated[float, Option(help="The latency to hold.")] = 100.0,
    fixed: Annotated[str | None, Option(help="Serve DEPTH,FINE,MODEL to all, with no agent.")] = None,
) -> None:
    """Serve recommendations at GET /rank?user=ID."""
    with needing("serve"):
        import uvicorn

        from tidewise.serve.pipeline import Pipeline
        from tidewise.serve.service import fixed_service, parse_tiers, priced_service

    pipeline = Pipeline(bundle)
    app = (
        fixed_service(pipeline, parse_tiers(fixed, pipeline.manifest)) if fixed else priced_service(pipeline, target_ms)
    )
    config = uvicorn.Config(app, host, port, log_level="warning", backlog=BACKLOG)
    config.load()
    gc.freeze()  # a full collection of what start-up loaded would take much of a latency target
    notes.print(f"Serving http://{host}:{port}/rank?user=1")
    uvicorn.Server(config).run()
