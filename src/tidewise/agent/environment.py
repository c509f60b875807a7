"""What a process is told of its controller: where it is, the token for it, and the labels of this replica."""

import os
from pathlib import Path
from urllib.parse import SplitResult, urlsplit

from pydantic import TypeAdapter, ValidationError

from tidewise._errors import InputError
from tidewise.contracts.policy import MAX_LABELS, Labels


def controller_urls(text: str) -> list[SplitResult]:
    """One URL, or a leader's and its standbys' with commas between."""
    try:
        urls = [urlsplit(each.strip()) for each in text.split(",")]
        if all(url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username for url in urls):
            return urls
    except (ValueError, AttributeError):
        pass
    raise InputError("controller is not a URL; expected one such as http://127.0.0.1:8700, or several with commas")


def token() -> str:
    """A file is read each time, so that its token can be rotated under a running service."""
    secret = os.environ.get("TIDEWISE_TOKEN", "")
    if file := os.environ.get("TIDEWISE_TOKEN_FILE"):
        try:
            secret = Path(file).read_text("utf-8-sig", "replace")
        except OSError as error:
            raise InputError(f"cannot read TIDEWISE_TOKEN_FILE, {file}: {error.strerror}") from error
    secret = secret.strip()
    if not (secret.isascii() and secret.isprintable()):
        raise InputError("the token travels in a header, so it must be one line of printable ASCII")
    return secret


def labels() -> dict[str, str]:
    text = os.environ.get("TIDEWISE_LABELS", "")
    pairs = (each.partition("=") for each in text.split(",") if each.strip())
    try:
        return TypeAdapter(Labels).validate_python({key.strip(): value.strip() for key, _, value in pairs})
    except ValidationError as error:
        expected = f"up to {MAX_LABELS} pairs such as zone=a,pool=blue"
        raise InputError(f"TIDEWISE_LABELS is {text!r}; expected {expected}") from error
