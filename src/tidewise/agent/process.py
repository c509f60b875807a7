"""What the agents of one process share: metrics, upkeep in the background, and a clean start after a fork."""

import os
import time
import weakref
from threading import Thread

from prometheus_client import REGISTRY

from tidewise.agent.descriptors import reserve_descriptors
from tidewise.agent.metrics import Metrics, forget_dead_workers, shared_folder
from tidewise.agent.module import Module

UPKEEP_S = 0.5

_modules: weakref.WeakSet[Module] = weakref.WeakSet()
metrics = Metrics(_modules)
REGISTRY.register(metrics)


def adopt(module: Module) -> None:
    _modules.add(module)
    reserve_descriptors()
    if module.log:
        weakref.finalize(module, module.log.flush)  # runs at exit too
    if module.log or shared_folder():
        # Not before the first request: a server that loads the application and then forks has no thread to lose.
        module.on_first_step.append(_start_upkeep)


def upkeep(module: Module) -> None:
    try:
        if module.log:
            module.log.flush()
        if folder := shared_folder():
            metrics.flush(module)
            forget_dead_workers(folder)
    except Exception:
        module.fault()


def _start_upkeep(module: Module) -> None:
    Thread(target=_keep_up, args=(weakref.ref(module),), name="tidewise", daemon=True).start()


def _keep_up(reference: weakref.ref[Module]) -> None:
    while module := reference():
        upkeep(module)
        del module
        time.sleep(UPKEEP_S)


def _start_afresh() -> None:
    metrics.reset()
    metrics.lock.release()
    for module in _modules:
        module.reset()
    if _modules:
        reserve_descriptors()


if hasattr(os, "register_at_fork"):
    # Holding the lock means that no flush is inside prometheus_client's own locks when they are copied.
    os.register_at_fork(before=metrics.lock.acquire, after_in_parent=metrics.lock.release, after_in_child=_start_afresh)
