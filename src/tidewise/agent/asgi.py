"""The ASGI adapter."""

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from typing import Any

from tidewise.agent import process
from tidewise.agent.backlog import clock_ms, socket_wait_ms
from tidewise.agent.door import Door
from tidewise.agent.request import Request
from tidewise.agent.turnstile import Turnstile

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class Asgi:
    def __init__(self, app: App, door: Door) -> None:
        self.app, self._door = app, door
        self._thread = threading.local()
        self._kernel_tells = False  # some sandboxes answer TCP_INFO with zeros

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        door = self._door
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and not door.exempts(path) and (request := await self._arrive(scope, receive)):
            try:
                return await self._serve(request, scope, receive, send)
            finally:
                door.leave(request)
        await self.app(scope, receive, send)
        if scope["type"] == "lifespan":  # a server that ends by signal runs no exit hooks
            process.upkeep(door.module)
        return None

    async def _arrive(self, scope: Message, receive: Receive) -> Request | None:
        module = self._door.module
        try:
            seen_ms = clock_ms()
            if not (turnstile := self._turnstile()):
                return module.begin(0.0)
            queued_ms = socket_wait_ms(_connection(receive))
            self._kernel_tells = self._kernel_tells or bool(queued_ms)
            if queued_ms is None or not self._kernel_tells:
                queued_ms = turnstile.unseen_ms(seen_ms)
            await turnstile.wait()
            request = module.begin(queued_ms + clock_ms() - seen_ms)
            if module.log:
                request.id = dict(scope.get("headers", ())).get(b"x-request-id", b"").decode("latin-1")
        except Exception:
            module.fault()
            return None
        return request

    def _turnstile(self) -> Turnstile | None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # trio
            return None
        turnstile: Turnstile | None = getattr(self._thread, "turnstile", None)
        if turnstile is None or turnstile.loop is not loop:
            turnstile = self._thread.turnstile = Turnstile(loop, self._door.module)
        return turnstile

    async def _serve(self, request: Request, scope: Message, receive: Receive, send: Send) -> None:
        door = self._door

        async def reply(message: Message) -> None:
            if not request.shed:  # else it is the framework's error page for the unwinding
                door.answer(request)
                await send(message)

        if not request.shed:
            token = door.module.request.set(request)
            try:
                await self._drive(self.app(scope, receive, reply), request)
            except BaseException as error:
                # Task groups and middleware may wrap `Shed` or replace it, so go by the request's flag.
                if not request.shed or isinstance(error, asyncio.CancelledError | KeyboardInterrupt | SystemExit):
                    raise
            finally:
                door.module.request.reset(token)
        if request.shed and door.fallback:
            await door.fallback(scope, receive, send)
        elif request.shed:
            headers = [(name.encode(), value.encode()) for name, value in door.headers]
            await send({"type": "http.response.start", "status": door.status, "headers": headers})
            await send({"type": "http.response.body", "body": door.body})

    @types.coroutine
    def _drive(self, work: Awaitable[None], request: Request) -> Generator[Any, Any, None]:
        """Await `work`, adding up the time for which it holds the event loop.

        On a busy loop, a request that has waited for I/O ahead of its first choice goes through the
        turnstile again. Its CPU work would otherwise run unsliced, along with all that woke with it.
        """
        module = self._door.module
        steps: Any = work.__await__() if hasattr(work, "__await__") else work
        resume, given = steps.send, None
        while True:
            request.resumed_ms = resumed_ms = clock_ms()
            try:
                signal = resume(given)
            except StopIteration:
                return
            finally:
                request.held_ms += clock_ms() - resumed_ms
                request.resumed_ms = given = None
            try:
                resume, given = steps.send, (yield signal)
                if module.busy and not (request.chosen or request.answered) and (turnstile := self._turnstile()):
                    yield from turnstile.wait().__await__()
            except BaseException as error:
                resume, given = steps.throw, error


def _connection(receive: Receive) -> Any:
    """ASGI does not pass the socket on. Under uvicorn, `receive` is a method of an object that has it."""
    transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
    return transport.get_extra_info("socket") if hasattr(transport, "get_extra_info") else None
