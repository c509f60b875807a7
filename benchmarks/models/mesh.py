"""The transformer's first steps on a mesh of CPU processes, beside one process, and in bf16. The log is simulated."""

import argparse
import math
import time
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.training.logs import views, write_csv
from tidewise.contracts.checkpoint import Position
from tidewise.data.stream.log import Log
from tidewise.train import ParameterServer, launch
from tidewise.train.distributed.group import Group
from tidewise.train.embedding.store import LocalStore
from tidewise.train.job import Job, afresh
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.loading.stepping import learn
from tidewise.train.recipes import learner_of
from tidewise.train.settings import settings_of

SETTINGS = {"width": 128, "layers": 4, "heads": 4, "batch": 32, "dense_lr": 0.0005, "bf16": False}


def steps(group, data, spec, settings, server, count):
    """Each step's mean loss, the dense parameters that this process holds, and its CPU time for a step."""
    store = server.client(group.rank) if server else LocalStore(settings.table())
    learner, losses = learner_of("transformer", spec, settings, 1), []
    loader, times_s = BatchLoader(spec, settings.batch, 0, 0, group), []
    for step in islice(loader.steps(Log(data, loader.columns), Position()), count):
        start_s = time.process_time()
        losses.append(group.sum(learn(learner, store, step.batch, spec.fields, group))[0] / settings.batch)
        times_s.append(time.process_time() - start_s)
    return np.array(losses), learner.parameters_held, np.median(times_s)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mesh", default="2x2x2")
    mesh = tuple(map(int, parser.parse_args().mesh.split("x")))
    with TemporaryDirectory() as scratch:
        table = views(2000, users=500, items=500)
        table = table.append_column("click", [np.char.str_len(table["item_tags"].to_numpy().astype(str)) > 30])
        job = Job("transformer", write_csv(table, Path(scratch, "log.csv")), Path(scratch), settings=SETTINGS)
        start = afresh(job, Log(job.data, job.hints(), partly=True)).checkpoint
        spec, settings = start.spec, settings_of(start.settings)
        alone, whole, exact_s = steps(Group(), job.data, spec, settings, None, 20)
        print(f"one process: loss {alone[0]:.6f} to {alone[-1]:.6f}, {whole:,} dense parameters, {spec.fields} tokens")
        half, _, half_s = steps(Group(), job.data, spec, settings.model_copy(update={"bf16": True}), None, 3)
        print(f"a step: {1000 * exact_s:.0f} ms in float32, {1000 * half_s:.0f} ms in bf16, {exact_s / half_s:.2f}x")
        print(f"bf16's loss is within {abs(half - alone[:3]).max():.1e}")
        with ParameterServer(**settings.table(), shards=1, workers=math.prod(mesh)) as server:
            split = settings.model_copy(update={"mesh": mesh})
            results = launch(steps, job.data, spec, split, server, 20, workers=math.prod(mesh))
        held = [count for _, count, _ in results]
        print(f"mesh {mesh}: the loss is within {abs(results[0][0] - alone).max():.1e} at each of 20 steps")
        print(f"a process holds {min(held):,} to {max(held):,} parameters, at most {max(held) / whole:.1%} of them")


if __name__ == "__main__":
    main()
