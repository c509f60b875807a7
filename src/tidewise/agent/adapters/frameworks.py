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
