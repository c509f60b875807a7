"""Ray's actors as threads, so that a fault can strike at a chosen instant. A task that is killed runs on, unheard."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from types import SimpleNamespace as Names


class RayError(Exception):
    pass


class RayTaskError(RayError):
    def __init__(self, cause):
        self.cause = cause


class Actor:
    def __init__(self, host, node, pid):
        self.host, self.task, self.node, self.pid = host, host._task, node, pid
        self.dead, self.awake, self._answers = False, threading.Event(), set()
        self.awake.set()
        self.call = Names(remote=lambda *arguments: self._run(host.call, *arguments))
        self.poll = Names(
            remote=lambda *wishes: self._run(lambda: (node, pid, host._noticed, self.task.report(*wishes)))
        )

    def die(self):
        self.dead = True
        for answer in list(self._answers):
            with suppress(InvalidStateError):
                answer.set_exception(RayError("the actor died"))

    def _run(self, function, *arguments):
        def run():
            with suppress(InvalidStateError):
                try:
                    self.awake.wait()
                    answer.set_result(function(*arguments))
                except Exception as error:
                    answer.set_exception(RayTaskError(error))
            self._answers.discard(answer)

        self._answers.add(answer := Future())
        self.die() if self.dead else threading.Thread(target=run, daemon=True).start()
        return Names(future=lambda: answer)


class ThreadedRay:
    exceptions = Names(RayError=RayError, RayTaskError=RayTaskError)
    util = Names(get_node_ip_address=lambda: "127.0.0.1")
    is_initialized, cluster_resources, kill = staticmethod(lambda: True), dict, staticmethod(Actor.die)

    def __init__(self):
        self.actors = []

    def nodes(self):
        return [{"NodeID": name, "Labels": {}, "Alive": True, "NodeManagerAddress": "127.0.0.1"} for name in "abc"]

    def remote(self, node="a", **_):
        def start(host):
            self.actors.append(Actor(host, node, len(self.actors) + 1))
            return self.actors[-1]

        return lambda kind: Names(remote=lambda *arguments: start(kind(*arguments)))

    def __getitem__(self, task):
        return self.actors[task.pid - 1]
