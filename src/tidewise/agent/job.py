"""The adapter for work that comes off a queue."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tidewise.agent.door import Door, pick_headers


@contextmanager
def job(door: Door, headers: Mapping[Any, Any], waited_ms: float) -> Iterator[None]:
    """Nothing is shed: the worker would take a message that was never handled for one that was."""
    module = door.module
    try:
        waited_ms = float(waited_ms)
        request = door.arrive(pick_headers(headers.items()), waited_ms if 0 < waited_ms < 1e12 else 0.0)
    except Exception:
        module.fault()
        request = None
    if request is None:
        yield
        return
    request.shed = request.sheddable = False
    token = module.request.set(request)
    try:
        yield
        door.answer(request)
    except Exception:
        door.answer(request, failed=True)
        raise
    finally:
        module.request.reset(token)
        door.leave(request)
