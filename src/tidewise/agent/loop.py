"""What the adapters for asyncio servers share: the turnstile of each event loop, and timing a request's task."""

import asyncio
import threading
import types
from collections.abc import Awaitable, Generator
from typing import Any

from tidewise.agent.backlog import clock_ms
from tidewise.agent.module import Module
from tidewise.agent.request import Request
from tidewise.agent.turnstile import Turnstile


class Loops:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._thread = threading.local()

    def turnstile(self) -> Turnstile | None:
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:  # trio
            return None
        turnstile: Turnstile | None = getattr(self._thread, "turnstile", None)
        if turnstile is None or turnstile.loop is not loop:
            turnstile = self._thread.turnstile = Turnstile(loop, self._module)
        return turnstile

    @types.coroutine
    def drive(self, work: Awaitable[Any], request: Request) -> Generator[Any, Any, Any]:
        """Await `work`, adding up the time for which it holds the event loop.

        On a busy loop, a request that has waited for I/O ahead of its first choice goes through the
        turnstile again. Its CPU work would otherwise run unsliced, along with all that woke with it.
        """
        module = self._module
        steps: Any = work.__await__() if hasattr(work, "__await__") else work
        resume, given = steps.send, None
        while True:
            request.resumed_ms = resumed_ms = clock_ms()
            try:
                signal = resume(given)
            except StopIteration as done:
                return done.value
            finally:
                request.held_ms += clock_ms() - resumed_ms
                request.resumed_ms = given = None
            try:
                resume, given = steps.send, (yield signal)
                waiting = not (request.chosen or request.answered or request.visits)
                if waiting and module.busy and (turnstile := self.turnstile()):
                    yield from turnstile.wait().__await__()
            except BaseException as error:
                resume, given = steps.throw, error
