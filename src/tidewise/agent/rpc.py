"""The gRPC adapters, for threads and for asyncio. They act on unary calls, and let streams pass."""

import asyncio
import inspect
import math
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

import grpc

from tidewise.agent import wire
from tidewise.agent.backlog import clock_ms
from tidewise.agent.call import Call
from tidewise.agent.door import Door, pick_headers
from tidewise.agent.loop import Loops
from tidewise.agent.module import Module
from tidewise.agent.request import Request, Shed

Code = grpc.StatusCode
FAILURES = {
    Code.UNKNOWN,
    Code.INTERNAL,
    Code.UNAVAILABLE,
    Code.DEADLINE_EXCEEDED,
    Code.RESOURCE_EXHAUSTED,
    Code.DATA_LOSS,
}
REFUSAL = Code.UNAVAILABLE, "Overloaded; try again shortly."


class _Entry:
    """One call's way in and out of a server."""

    def __init__(self, door: Door, details: Any) -> None:
        self._door, self._details, self._seen_ms = door, details, clock_ms()

    def arrive(self, context: Any, unseen_ms: float = 0.0) -> Request | None:
        try:
            queued_ms, left_s = unseen_ms + clock_ms() - self._seen_ms, context.time_remaining()
            limit_ms = math.inf if left_s is None else queued_ms + 1000 * left_s
            return self._door.arrive(pick_headers(self._details.invocation_metadata or ()), queued_ms, False, limit_ms)
        except Exception:
            self._door.module.fault()
            return None

    def answer(self, request: Request, context: Any, raised: bool) -> None:
        try:
            code = context.code()
            if offer := self._door.answer(request, code in FAILURES if isinstance(code, Code) else raised):
                context.set_trailing_metadata((*(context.trailing_metadata() or ()), (wire.OFFER, offer)))
        except Exception:
            self._door.module.fault()

    def in_thread(self, behaviour: Callable[..., Any]) -> Callable[..., Any]:
        door = self._door

        def serve(message: Any, context: Any) -> Any:
            if (request := self.arrive(context)) is None:
                return behaviour(message, context)
            door.module.request.set(request)
            try:
                if not request.shed:
                    reply = behaviour(message, context)
                    self.answer(request, context, False)
                    return reply
            except Shed:
                pass
            except Exception:
                self.answer(request, context, True)
                raise
            finally:
                door.leave(request)
            return context.abort(*REFUSAL)

        return lambda message, context: copy_context().run(serve, message, context)

    def on_loop(self, behaviour: Callable[..., Any], loops: Loops) -> Callable[..., Any]:
        door = self._door

        async def serve(message: Any, context: Any) -> Any:
            unseen_ms = 0.0
            if turnstile := loops.turnstile():
                unseen_ms = turnstile.unseen_ms(clock_ms())
                await turnstile.wait()
            if (request := self.arrive(context, unseen_ms)) is None:
                return await behaviour(message, context)
            token = door.module.request.set(request)
            try:
                if not request.shed:
                    reply = await loops.drive(behaviour(message, context), request)
                    self.answer(request, context, False)
                    return reply
            except BaseException as error:
                if not request.shed or isinstance(error, asyncio.CancelledError):  # a task group may wrap `Shed`
                    if isinstance(error, Exception):
                        self.answer(request, context, True)
                    raise
            finally:
                door.module.request.reset(token)
                door.leave(request)
            return await context.abort(*REFUSAL)

        return serve


def _unary(door: Door, details: Any, handler: Any) -> bool:
    return bool(handler and handler.unary_unary and not door.exempts(details.method))


def _handler(like: Any, behaviour: Callable[..., Any]) -> Any:
    return grpc.unary_unary_rpc_method_handler(behaviour, like.request_deserializer, like.response_serializer)


class Server(grpc.ServerInterceptor):
    """gRPC runs this as a call comes in, and the handler once a thread is free. Between the two lies the queue."""

    def __init__(self, door: Door) -> None:
        self._door = door

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = continuation(handler_call_details)
        if not _unary(self._door, handler_call_details, handler):
            return handler
        return _handler(handler, _Entry(self._door, handler_call_details).in_thread(handler.unary_unary))


class AioServer(grpc.aio.ServerInterceptor):
    def __init__(self, door: Door) -> None:
        self._door, self._loops = door, Loops(door.module)

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        if not _unary(self._door, handler_call_details, handler) or not inspect.iscoroutinefunction(
            handler.unary_unary
        ):
            return handler
        return _handler(handler, _Entry(self._door, handler_call_details).on_loop(handler.unary_unary, self._loops))


class _Details(NamedTuple):
    method: str
    timeout: float | None
    metadata: Any
    credentials: Any
    wait_for_ready: bool | None
    compression: Any


def _start(module: Module, name: str, details: Any) -> tuple[Call, list[tuple[str, Any]]]:
    metadata = list(details.metadata or ())
    call = Call(module, name, wire.others_of(pick_headers(metadata).get(wire.BAGGAGE, "")))
    headers = call.__enter__().headers
    return call, [*(pair for pair in metadata if pair[0] not in headers), *headers.items()]


def _finish(call: Call, code: Any, trailing: Any) -> None:
    call.replied(500 if code in FAILURES else 200, dict(tuple(trailing or ())))
    call.__exit__(None, None, None)


class Client(grpc.UnaryUnaryClientInterceptor):
    """The deadline goes as metadata. A call's own timeout, which cancels it, stays the caller's to set."""

    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name

    def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        details = client_call_details
        call, metadata = _start(self._module, self._name, details)
        kept = details.credentials, details.wait_for_ready, details.compression
        outcome = continuation(_Details(details.method, details.timeout, metadata, *kept), request)
        outcome.add_done_callback(lambda done: _finish(call, done.code(), done.trailing_metadata()))
        return outcome


class AioClient(grpc.aio.UnaryUnaryClientInterceptor):
    def __init__(self, module: Module, name: str) -> None:
        self._module, self._name = module, name

    async def intercept_unary_unary(self, continuation: Any, client_call_details: Any, request: Any) -> Any:
        call, metadata = _start(self._module, self._name, client_call_details)
        code = trailing = None
        try:
            outcome = await continuation(client_call_details._replace(metadata=grpc.aio.Metadata(*metadata)), request)
            code, trailing = await outcome.code(), await outcome.trailing_metadata()
            return outcome
        finally:
            _finish(call, code, trailing)
