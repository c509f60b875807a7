"""Checking a mesh against the model before any process starts. It loads no PyTorch."""

import math
from dataclasses import replace

from tidewise._errors import InputError
from tidewise.train.distributed.group import Group, launched
from tidewise.train.job import Job, newest
from tidewise.train.outcome import Outcome
from tidewise.train.recipes import recipe_of
from tidewise.train.runners import fitting
from tidewise.train.settings import settings_of


def fit(job: Job, launcher: Group) -> Outcome | None:
    earlier = newest(job, lambda _: None)
    given = {"mesh": None, **job.settings}  # a checkpoint's own mesh no longer holds
    settings = settings_of({**(earlier.checkpoint.settings if earlier else recipe_of(job.model).defaults), **given})
    if settings.width % settings.heads:
        raise InputError(f"{settings.heads} heads do not divide a width of {settings.width}; change either with --set")
    if earlier:
        for name in ("width", "layers", "heads"):
            if getattr(settings, name) != earlier.checkpoint.settings[name]:
                raise InputError(
                    f"{earlier.folder} was trained with another {name}; to start afresh, choose another --out"
                )
    if settings.mesh:
        _, slices, stages = settings.mesh
        mesh, size = f"--mesh {'x'.join(map(str, settings.mesh))}", math.prod(settings.mesh)
        for ways, kind, name in ((slices, "tensor", "heads"), (stages, "pipeline", "layers")):
            if (count := getattr(settings, name)) % ways:
                raise InputError(
                    f"{mesh} does not divide the model: {ways}-way {kind} parallelism cannot share {count} {name}"
                    f" equally; change the mesh, or --set {name}={math.ceil(count / ways) * ways}"
                )
        workers = (launched() or [0, job.workers if job.workers > 1 else size])[1]
        if workers != size:
            raise InputError(f"{mesh} has {size} workers, and the job has {workers}")
        job = job if launched() else replace(job, workers=size, shards=job.shards or min(size, 2))
        job.check()
    return fitting.fit(replace(job, settings=given), launcher)
