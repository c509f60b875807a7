"""Finding the web framework behind an application. Tidewise imports none that its host has not."""

import sys
from typing import Any

MOST_LAYERS = 100


def find(app: Any, package: str, name: str) -> Any:
    """The instance of that class which `app` is, is a method of, or wraps as middleware does; else None."""
    kind = getattr(sys.modules.get(package), name, ())
    for _ in range(MOST_LAYERS):
        app = getattr(app, "__self__", app)
        if app is None or isinstance(app, kind):
            return app
        app = getattr(app, "app", None)
    return None


def guard_django() -> bool:
    """Returns whether this process serves with Django. Its handler may lie behind any router, so none is sought."""
    if loaded := "django.core.handlers.base" in sys.modules:
        from tidewise.agent.adapters import django

        django.guard_views()
    return loaded
