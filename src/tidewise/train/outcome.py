"""How a training ends."""

from dataclasses import dataclass

from tidewise.contracts.checkpoint import Checkpoint
from tidewise.contracts.model import Bundle
from tidewise.train.export.quality import Quality


class StoppedError(InterruptedError):
    """Training was asked to stop, and did so at a checkpoint."""


@dataclass(frozen=True)
class Outcome:
    checkpoint: Checkpoint  # the last one
    bundle: Bundle
    ids: int
    held_rows: int
    quality: Quality
