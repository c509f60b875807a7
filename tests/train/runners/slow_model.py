"""A user's model that leaves the cores idle, and whose process dies in the middle of a save if it finds a file."""

import os
import signal
import sys
import time

import torch

from tidewise.contracts.arrays import write_arrays
from tidewise.train.loop import trainer


def write_or_die(path, arrays):
    if (trigger := path.parents[3] / "die").exists():
        trigger.unlink()
        path.write_bytes(b"cut short")
        os.kill(os.getpid(), signal.SIGKILL)
    write_arrays(path, arrays)


class Slow(torch.nn.Linear):
    def __init__(self, fields, dim):
        super().__init__(fields * dim, 1)
        self._pause_s = 0 if "pytest" in sys.modules else 0.1
        if self._pause_s:
            trainer.write_arrays = write_or_die

    def forward(self, fields):
        time.sleep(self._pause_s)
        return super().forward(fields.flatten(1))
