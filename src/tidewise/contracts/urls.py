"""Checking the address of a service that a user names."""

from urllib.parse import SplitResult, urlsplit

from tidewise._errors import InputError


def http_url(name: str, url: str, example: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable():
            return parts
    except ValueError:
        pass
    shown = url.rpartition("@")[2]  # without a password
    raise InputError(f"{name} is {shown!r}; expected a URL such as {example}")
