"""Checking the address of a service that a user names."""

from urllib.parse import SplitResult, urlsplit

from tidewise._errors import InputError


def http_url(name: str, url: str, example: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    raise InputError(f"{name} is {url!r}; expected a URL such as {example}")
