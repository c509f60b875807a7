"""The demo's last part: the service under a controller, through wave after wave, for the panel to show."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tidewise.demo import surge
from tidewise.demo.journey import Basket
from tidewise.lab.replay import replay
from tidewise.lab.run import Run
from tidewise.lab.schedule import Step, from_steps
from tidewise.lab.servers import free_port, running

CALM_S, SURGE_S, AFTER_S = 14.0, 12.0, 6.0  # long enough for an alert to learn what is normal, fire and resolve
CORES_FOR_TWO = 4  # a second replica lets a rollout be tried, where it and the client each have a core


@dataclass(frozen=True)
class Stage:
    panel_url: str  # it signs its visitor in
    replica_urls: Sequence[str]

    def wave(
        self, baskets: Sequence[Basket], steps: Sequence[Step], seed: int, on_progress: Callable[[Run, int], None]
    ) -> Run:
        """`steps` has the rates for one replica."""
        urls = self.replica_urls
        lengths_s = zip(steps, (CALM_S, SURGE_S, AFTER_S), strict=True)
        planned_s = from_steps([(rate * len(urls), length_s) for (rate, _), length_s in lengths_s], seed)

        def url_of(index: int) -> str:
            return f"{urls[index % len(urls)]}/rank?user={baskets[index % len(baskets)].household}"

        return replay(url_of, planned_s, surge.TIMEOUT_S, on_progress=on_progress)


@contextmanager
def staged(bundle: Path, data: Path) -> Iterator[Stage]:
    port, token = free_port(), secrets.token_urlsafe(16)
    command = [sys.executable, "-m", "tidewise", "controller", "--data", str(data), "--port", str(port)]
    # Empty values keep the demo away from any real controller's database, webhook or token.
    ours = {"TIDEWISE_TOKEN": token, "TIDEWISE_TOKEN_FILE": "", "TIDEWISE_DATABASE": "", "TIDEWISE_WEBHOOK": ""}
    with ExitStack() as stack:
        url = stack.enter_context(running(command, port, ours))
        zones = "ab" if (os.cpu_count() or 1) >= CORES_FOR_TWO else "a"
        told = [{**ours, "TIDEWISE_CONTROLLER": url, "TIDEWISE_LABELS": f"zone={zone}"} for zone in zones]
        urls = [stack.enter_context(surge.deployment(bundle, None, environment=each)) for each in told]
        yield Stage(f"{url}/#token={token}", urls)
