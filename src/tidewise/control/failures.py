"""Telling a failure of the work from a client's mistake, which no cheaper tier would have avoided."""

# Exceptions that mean a 4xx and carry no status, by name, since their frameworks need not be installed.
CLIENT_ERRORS = {
    "django.core.exceptions.BadRequest",
    "django.core.exceptions.ObjectDoesNotExist",
    "django.core.exceptions.PermissionDenied",
    "django.core.exceptions.SuspiciousOperation",
    "django.core.exceptions.ValidationError",
    "django.http.response.Http404",
    "fastapi.exceptions.RequestValidationError",
}
GRPC_FAILURES = {"UNKNOWN", "INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "DATA_LOSS"}


def status_fails(status: int) -> bool:
    """408 and 429 are in the client's range, but say that the server timed out or is overloaded."""
    return status >= 500 or status in (408, 429)


def is_failure(error: BaseException) -> bool:
    """Every exception is a failure, unless it stands for a redirect or a client's error in HTTP or gRPC."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_failure, error.exceptions))
    for holder in (error, getattr(error, "response", None)):
        for name in ("status_code", "status", "code"):
            if isinstance(status := getattr(holder, name, None), int) and 300 <= status < 600:
                return status_fails(status)
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__}
    if "grpc.RpcError" in kinds and callable(code := getattr(error, "code", None)):
        return code().name in GRPC_FAILURES
    return kinds.isdisjoint(CLIENT_ERRORS)
