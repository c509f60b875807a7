"""Caution with a back end that has yet to be measured.

Its first streams teach nothing until they end. By then a surge would have queued so many at the top tier that every
client gives up, and a stream that is cut short teaches nothing either.
"""

from collections.abc import Hashable


class SlowStart:
    def __init__(self, concurrency: float) -> None:
        self._concurrency = concurrency
        self._unanswered: dict[Hashable, float] = {}  # with when each began
        self._streaming: set[Hashable] = set()

    @property
    def streaming(self) -> bool:
        return bool(self._streaming)

    def full(self, now_ms: float, pace_ms: float) -> bool:
        """Streams hold half of its slots, or a block has waited past the target. The next gets the lowest tier."""
        if self._streaming and 2 * (len(self._streaming) + len(self._unanswered)) >= self._concurrency:
            return True
        return now_ms - min(tuple(self._unanswered.values()), default=now_ms) > pace_ms

    def send(self, block: Hashable, now_ms: float) -> None:
        self._unanswered[block] = now_ms

    def note_first_chunk(self, block: Hashable) -> None:
        if self._unanswered.pop(block, None) is not None:
            self._streaming.add(block)

    def release(self, block: Hashable) -> None:
        """Its request has ended."""
        self._unanswered.pop(block, None)
        self._streaming.discard(block)
