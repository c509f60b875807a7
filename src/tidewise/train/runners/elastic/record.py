"""A job's recoveries, and how long each held it up."""

import time
from collections import deque

from tidewise.contracts.assignment import Recovery, Tier
from tidewise.train.runners.scheduler import Scheduler

RECENT = 100
REMEDIES = {"migration": "moved its work", "task": "the others went on", "job": "went back to the last checkpoint"}


class Record:
    """A pause runs from the last step of one generation to the first of a later one."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._open, self._recent = scheduler, list[Recovery](), deque[Recovery](maxlen=RECENT)
        self._stepped_s, self._paused, self._short = 0.0, False, False

    def begin(self, tier: Tier, cause: str) -> None:
        self._open.append(Recovery(tier=tier, cause=cause, at_s=time.time(), pause_s=0))

    def escalate(self, lost_steps: int) -> None:
        if not self._open:
            self.begin("job", "The workers lost their state")
        self._open[-1] = self._open[-1].model_copy(update={"tier": "job", "lost_steps": max(lost_steps, 0)})

    def pause(self) -> None:
        self._paused = True

    def last_step(self, at_s: float, first_s: float) -> None:
        """Of a generation that has ended. If it was too short to be heard from, the pause before it goes on."""
        if first_s <= self._stepped_s:
            self._stepped_s = max(self._stepped_s, at_s)

    def stepped(self, first_s: float, last_s: float, short: bool) -> None:
        """While the job is `short` of a worker, the pause in which that one joins belongs to the last recovery."""
        if self._paused:
            pause_s, heartbeat = max(first_s - (self._stepped_s or first_s), 0), self._scheduler.heartbeat
            if self._short and not self._open:
                self._recent[-1] = self._recent[-1].model_copy(update={"pause_s": self._recent[-1].pause_s + pause_s})
            counts = dict(heartbeat.recoveries)
            for each in self._open:
                counts[each.tier] += 1
                self._recent.append(each.model_copy(update={"pause_s": pause_s}))
                self._scheduler.say(f"{each.cause}; {REMEDIES[each.tier]} after a pause of {pause_s:.1f} s")
            self._short, self._open, self._paused = short and (self._short or bool(self._open)), [], False
            self._scheduler.tell(recoveries=counts, recent=tuple(self._recent), paused_s=heartbeat.paused_s + pause_s)
        self._stepped_s = max(self._stepped_s, last_s)
