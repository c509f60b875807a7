"""A simulated server of a language model, and the real agent in front of its streams."""

from asyncio import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from testbed.back_ends import Played
from tidewise.agent.knob import Knob
from tidewise.agent.module import Module
from tidewise.lab.schedule import from_steps
from tidewise.lab.simulation.events import Events
from tidewise.lab.simulation.replica import Replica, Visit

TOKENS, GAINS = [4, 8, 16, 32, 64], [0.4, 0.6, 0.78, 0.91, 1.0]
SLOTS, TARGET_MS, PATIENCE_MS = 4, 1500, 7500


@dataclass(eq=False)
class Stream:
    left: int
    until_ms: float
    wake: partial
    begun: bool = False


class Decoder:
    """Each step gives a token to every stream in a slot, and takes longer for each. It drops those given up on."""

    def __init__(self, events, token_ms):
        self._events, self._token_ms, self._streams, self._busy = events, token_ms, [], False

    def take(self, stream):
        self._streams.append(stream)
        if not self._busy:
            self._step([])

    def _step(self, batch):
        for stream in batch:
            stream.left -= 1
        ended = [each for each in self._streams if not each.left or each.until_ms < self._events.now_ms]
        self._streams = [each for each in self._streams if each not in ended]
        self._busy = bool(following := self._streams[:SLOTS])
        if following:
            self._events.at(self._events.now_ms + self._token_ms * (0.4 + 0.9 * len(following)), self._step, following)
        for stream in dict.fromkeys([*(each for each in batch if not each.begun), *ended]):
            stream.begun |= stream in batch
            stream.wake()


def play_streams(token_ms, steps, seed=0, inside=True, fixed=None, **knob):
    """The choice is held open `inside` the stream, as by the proxy, or left before it. `fixed` tokens overrule it."""
    events, times_s = Events(), from_steps(steps, seed)
    values, rows = np.random.default_rng(seed + 1).lognormal(0, 1.2, len(times_s)), np.full((len(times_s), 2), -1.0)
    replica, decoder = Replica(events, module := Module("chat", TARGET_MS)), Decoder(events, token_ms)
    length = Knob(module, "length", TOKENS, GAINS, remote=True, **knob)

    async def generate(index, visit, tokens):
        request, tokens = module.request.get(), fixed or tokens
        stream = Stream(tokens, visit.arrived_ms + PATIENCE_MS, partial(replica.resume, visit))
        events.at(replica.now_ms, decoder.take, stream)
        while stream.left:
            await replica.wait(visit)
            if stream.left and stream.until_ms < events.now_ms:
                raise CancelledError
            request.begin_reply(failed=False, streamed=True)
            request.note_chunk()
        rows[index] = TOKENS.index(tokens), request.first_chunk_ms - visit.arrived_ms

    async def handle(index, visit):
        with suppress(CancelledError):
            with length.choose(value=float(values[index])) as tokens:
                if inside:
                    await generate(index, visit, tokens)
            if not inside:
                await generate(index, visit, tokens)
        return True

    for index, time_s in enumerate(times_s.tolist()):
        events.at(1000 * time_s, replica.take, Visit(partial(handle, index), handling_ms=0.05))
    events.finish()
    assert not module.faults["internal"]
    return Played(times_s, values, rows[:, 0].astype(int), rows[:, 1])
