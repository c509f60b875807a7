"""Noting tiers and prices on OpenTelemetry spans, in a process that traces. Tidewise never imports it."""

import sys
from collections.abc import Callable
from typing import Any


def find() -> Callable[[], Any] | None:
    """OpenTelemetry's `get_current_span`, unless only its API is loaded, which records nothing."""
    trace: Any = sys.modules.get("opentelemetry.trace")
    if not hasattr(trace, "get_current_span"):
        return None
    idle = isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if idle and "opentelemetry.sdk.trace" not in sys.modules else trace.get_current_span


def annotate(span: Any, knob: str, tier: str, price: float) -> None:
    if span.is_recording():
        span.set_attributes({f"tidewise.tier.{knob}": tier, "tidewise.price": price})
