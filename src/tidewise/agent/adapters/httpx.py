"""The httpx adapter."""

from functools import cached_property
from typing import Any

import httpx

from tidewise.agent.call import Call
from tidewise.agent.module import Module
from tidewise.contracts import headers


class Transport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """Serves a `Client` or an `AsyncClient`. A call ends when its reply's headers have come."""

    def __init__(self, module: Module, name: str, inner: Any) -> None:
        self._module, self._name = module, name
        if inner is not None:
            self._sync = self._async = inner

    @cached_property
    def _sync(self) -> httpx.BaseTransport:
        return httpx.HTTPTransport()

    @cached_property
    def _async(self) -> httpx.AsyncBaseTransport:
        return httpx.AsyncHTTPTransport()

    def __enter__(self) -> "Transport":
        self._sync.__enter__()
        return self

    async def __aenter__(self) -> "Transport":
        await self._async.__aenter__()
        return self

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        transport, call = self._sync, self._call(request)
        with call:
            request.headers.update(call.headers)
            return _noted(call, transport.handle_request(request))

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport, call = self._async, self._call(request)
        with call:
            request.headers.update(call.headers)
            return _noted(call, await transport.handle_async_request(request))

    def close(self) -> None:
        self._sync.close()

    async def aclose(self) -> None:
        await self._async.aclose()

    def _call(self, request: httpx.Request) -> Call:
        return Call(self._module, self._name, headers.others_of(request.headers.get(headers.BAGGAGE, "")))


def _noted(call: Call, response: httpx.Response) -> httpx.Response:
    call.replied(response.status_code, response.headers)
    return response
