"""Working with the tracers and error trackers that a process has loaded. Tidewise imports none of them."""

import sys
from functools import cache
from typing import Any

from tidewise.agent.module import Module


def find_tracer(module: Module) -> None:
    """Give the module OpenTelemetry's `get_current_span`, unless only its API is loaded, which records nothing."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    if hasattr(trace, "get_current_span"):
        idle = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
        module.current_span = None if idle and "opentelemetry.sdk.trace" not in sys.modules else trace.get_current_span


def annotate(span: Any, knob: str, tier: str, price: float) -> None:
    if span.is_recording():
        span.set_attributes({f"tidewise.tier.{knob}": tier, "tidewise.price": price})


@cache
def hide_from_sentry(kind: type[BaseException]) -> None:
    """Sentry reports whatever passes through its middleware, even what is no `Exception`."""
    if scope := getattr(sys.modules.get("sentry_sdk"), "get_global_scope", None):
        scope().add_error_processor(lambda event, raised: None, kind)
