import gc
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tidewise._errors import InputError
from tidewise.cli.terminal import needing, notes, printable

BACKLOG = 4096
GC_THRESHOLD = 2000  # few enough objects that no collection is felt


def serve(
    bundle: Annotated[Path, Argument(metavar="DIR", help="A model from tidewise train, or the demo's bundle.")],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    target_ms: Annotated[float, Option(help="The latency to hold.")] = 100.0,
    fixed: Annotated[
        str | None, Option(help="The demo's bundle: serve DEPTH,FINE,MODEL to all, with no agent.")
    ] = None,
    above: Annotated[
        str | None, Option(help="With --fixed: N:DEPTH,FINE,MODEL is served above N requests in flight.")
    ] = None,
    keep: Annotated[float, Option(help="The demo's bundle: keep this share of the value, for the least CPU.")] = 1.0,
    float32: Annotated[bool, Option("--float32", help="A trained model: do not use its int8 graph.")] = False,
    duplicates: Annotated[
        Path | None, Option(help="The demo's bundle: groups from images duplicates --json. A slate shows one of each.")
    ] = None,
    certificate: Annotated[Path | None, Option(help="Serve HTTPS: a PEM file with a certificate and its key.")] = None,
    trust_network: Annotated[
        bool,
        Option(
            "--trust-network",
            help="Your own proxy or mesh guards --host, so it needs no TIDEWISE_SERVE_TOKEN or --certificate.",
        ),
    ] = False,
) -> None:
    """Serve a trained model at POST /score, or the demo's recommender at GET /rank?user=ID."""
    with needing("serve"):
        import uvicorn

        from tidewise.cli.stores import fetched_model, refreshed
        from tidewise.contracts.model import holds_a_model
        from tidewise.serve.access import required_token, with_token

        token = required_token(host, certificate, trust_network)
        if (above and not fixed) or (fixed and keep != 1):
            raise InputError("--above goes with --fixed, and --keep goes without it")
        if holds_a_model(bundle := fetched_model(bundle)):
            from tidewise.serve.current import Current
            from tidewise.serve.scoring import scoring_service

            if fixed or duplicates or keep != 1 or not target_ms > 0:
                raise InputError("a trained model takes no --fixed, --keep or --duplicates, and a --target-ms above 0")
            current = Current(bundle, float32, _note)
            app: Any = scoring_service(current, target_ms)
            route = "/score"
        else:
            from tidewise.serve.service import Recommender, fixed_service, parse_switch, parse_tiers, priced_service

            recommender, route = Recommender(bundle, _note, duplicates), "/rank?user=1"
            if fixed:
                manifest = recommender.model.manifest
                switch = parse_switch(above, manifest) if above else None
                app = fixed_service(recommender, parse_tiers(fixed, manifest), switch)
            else:
                app = priced_service(recommender, target_ms, keep)
    config = uvicorn.Config(
        with_token(app, token) if token else app,
        host,
        port,
        log_level="warning",
        backlog=BACKLOG,
        access_log=False,
        proxy_headers=False,
        ssl_certfile=certificate,
    )
    config.load()
    gc.freeze()  # a full collection of what start-up loaded would take much of a latency target
    gc.set_threshold(GC_THRESHOLD)
    url = f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}{route}"
    notes.print(f"Serving {url}" + (", to callers with the TIDEWISE_SERVE_TOKEN" if token else ""))
    with refreshed(bundle, deep=False):
        uvicorn.Server(config).run()


def _note(text: str) -> None:
    notes.print(printable(text))
