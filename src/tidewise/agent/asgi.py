"""The ASGI adapter."""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tidewise.agent import process, wire
from tidewise.agent.backlog import clock_ms, socket_wait_ms
from tidewise.agent.door import Door, pick_headers
from tidewise.agent.loop import Loops
from tidewise.agent.request import Request

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class Asgi:
    def __init__(self, app: App, door: Door) -> None:
        self.app, self._door = app, door
        self._loops = Loops(door.module)
        self._kernel_tells = False  # some sandboxes answer TCP_INFO with zeros

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        door = self._door
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] == "http" and not door.exempts(path) and (request := await self._arrive(scope, receive)):
            try:
                return await self._serve(request, scope, receive, send)
            except Exception:
                door.answer(request, failed=True)
                raise
            finally:
                door.leave(request)
        await self.app(scope, receive, send)
        if scope["type"] == "lifespan":  # a server that ends by signal runs no exit hooks
            process.upkeep(door.module)
        return None

    async def _arrive(self, scope: Message, receive: Receive) -> Request | None:
        module = self._door.module
        try:
            seen_ms, headers = clock_ms(), pick_headers(scope.get("headers", ()))
            if not (turnstile := self._loops.turnstile()):
                return self._door.arrive(headers, 0.0)
            queued_ms = socket_wait_ms(_connection(receive))
            self._kernel_tells = self._kernel_tells or bool(queued_ms)
            if queued_ms is None or not self._kernel_tells:
                queued_ms = turnstile.unseen_ms(seen_ms)
            await turnstile.wait()
            return self._door.arrive(headers, queued_ms + clock_ms() - seen_ms)
        except Exception:
            module.fault()
            return None

    async def _serve(self, request: Request, scope: Message, receive: Receive, send: Send) -> None:
        door = self._door

        async def reply(message: Message) -> None:
            if not request.shed:  # else it is the framework's error page for the unwinding
                if offer := door.answer(request, message.get("status", 200) >= 500):
                    headers = [*message.get("headers", ()), (wire.OFFER.encode(), offer.encode())]
                    message = {**message, "headers": headers}
                await send(message)

        if not request.shed:
            token = door.module.request.set(request)
            try:
                await self._loops.drive(self.app(scope, receive, reply), request)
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


def _connection(receive: Receive) -> Any:
    """ASGI does not pass the socket on. Under uvicorn, `receive` is a method of an object that has it."""
    transport: Any = getattr(getattr(receive, "__self__", None), "transport", None)
    return transport.get_extra_info("socket") if hasattr(transport, "get_extra_info") else None
