"""The simple alternative to a price: a cheaper setting whenever too many requests are in flight."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

Setting = TypeVar("Setting")
Result = TypeVar("Result")


class Switch(Generic[Setting]):
    """For work that blocks the event loop. Requests take turns, and between turns the loop counts new arrivals."""

    def __init__(self, usual: Setting, cheap: Setting, limit: int) -> None:
        self._usual, self._cheap, self._limit = usual, cheap, limit
        self._in_flight, self._turn = 0, asyncio.Lock()

    async def run(self, work: Callable[[Setting], Result]) -> Result:
        self._in_flight += 1
        try:
            async with self._turn:
                if self._in_flight == 1:  # others may have arrived with it
                    await asyncio.sleep(0)
                return work(self._cheap if self._in_flight > self._limit else self._usual)
        finally:
            self._in_flight -= 1
