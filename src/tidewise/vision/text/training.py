"""Training the detector. Each worker has its own reader and bounded queue, and gradients meet in one all-reduce."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from tidewise._errors import InputError
from tidewise.contracts.arrays import Array, read_arrays, write_arrays
from tidewise.contracts.durable import replacing
from tidewise.contracts.images import TextModel
from tidewise.train.distributed.group import Group
from tidewise.train.loading.ahead import Ahead
from tidewise.vision.export import graph_of
from tidewise.vision.pictures import fitted, open_picture
from tidewise.vision.running import checked_side
from tidewise.vision.text.boxes import CELLS, Quality, fit_anchors, quality
from tidewise.vision.text.canvas import Scene, Source, batches
from tidewise.vision.text.detector import lines_in
from tidewise.vision.text.labels import Labelled
from tidewise.vision.text.loss import Ignoring, Truth, ignored_in_blocks, yolo_loss
from tidewise.vision.text.muon import Muon
from tidewise.vision.text.network import Served, Yolo
from tidewise.vision.text.rendered import Rendered
from tidewise.vision.workers import Workers

STEPS = 800
BATCH = 2  # canvases for each worker
QUEUED = 4
MUON_RATE, ADAM_RATE, DECAY, WARM_STEPS = 0.02, 0.01, 0.03, 10
HELD_EVERY, MAX_HELD = 10, 100
DECODED_PICTURES = 1000  # kept by each worker: at most 1.5 GB
ANCHOR_SCENES = 100
THRESHOLDS = [step / 20 for step in range(2, 15)]
USUAL_THRESHOLD = 0.3  # with too few pictures to hold any out
RENDERED_THRESHOLD = 0.6  # below it, most of what such a model finds in photographs is not text
CHECKPOINT, CHECKPOINT_VERSION = "checkpoint.safetensors", 1
CHECKPOINT_STEPS, FIRST_NOTE_STEPS, NOTE_S = 50, 12, 30.0


@dataclass(frozen=True)
class TextJob:
    out: Path
    labelled: Sequence[Labelled] = ()
    """With none, it learns from rendered text."""
    steps: int = STEPS
    side: int = 608

    def split(self) -> tuple[list[Labelled], list[Labelled]]:
        """To learn from, and to choose the settings on."""
        held = range(HELD_EVERY - 1, len(self.labelled), max(HELD_EVERY, len(self.labelled) // MAX_HELD))
        rest = [each for place, each in enumerate(self.labelled) if place not in held]
        if not any(len(each.boxes) for each in rest):
            return list(self.labelled), []
        return rest, [self.labelled[place] for place in held]

    def mark(self) -> Array:
        """A checkpoint is of use only to the job that wrote it."""
        facts = CHECKPOINT_VERSION, self.steps, self.side, [(e.path, e.boxes.tobytes()) for e in self.labelled]
        return np.frombuffer(hashlib.sha256(repr(facts).encode()).digest(), np.uint8)


class Outcome(NamedTuple):
    threshold: float
    two_sizes: bool
    held_out: Quality | None


class Learner:
    def __init__(self, anchors: Array, group: Group, ignoring: Ignoring = ignored_in_blocks) -> None:
        torch.manual_seed(0)
        self.network, self._group, self._ignoring = Yolo(anchors).to(group.device), group, ignoring
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        outputs = set(self.network.outputs.parameters())
        inner = [each for each in self.network.parameters() if each.ndim == 4 and each not in outputs]
        self._muon = Muon(inner, DECAY)
        self._adam = torch.optim.Adam([p for p in self.network.parameters() if p not in set(inner)], betas=(0.9, 0.98))

    def step(self, pixels: Array, truth: Truth, rate: float) -> float:
        self.network.zero_grad()
        logits = self.network(torch.from_numpy(pixels).to(self._group.device))
        loss = yolo_loss(logits, self.network.anchors, truth, self._ignoring)
        loss.backward()  # type: ignore[no-untyped-call]
        self._group.average(self.network)
        self._adam.param_groups[0]["lr"] = rate * ADAM_RATE
        self._adam.step()
        self._muon.step(rate * MUON_RATE)
        return loss.item()


def train_detector(job: TextJob, workers: Workers) -> Outcome:
    """Goes on from the checkpoint in `job.out`, if the same job left one."""
    checked_side(job.side)
    TextModel.claim(job.out)
    _check_checkpoint(job.out / CHECKPOINT)
    return workers.run(_learn, job)


def labelled_source(labelled: Sequence[Labelled], side: int) -> Source:
    decoded = lru_cache(DECODED_PICTURES)(open_picture)

    def draw(random: np.random.Generator, _: int) -> Scene:
        each = labelled[int(random.integers(len(labelled)))]
        stretch = np.exp(random.uniform(-0.25, 0.2) + random.uniform(-0.1, 0.1, 2))
        width, height = np.ceil(stretch * fitted(each.size, side)).astype(int).tolist()
        picture = decoded(each.path, side).resize((width, height), Image.Resampling.BILINEAR)
        return picture, each.boxes * (picture.size * 2)

    return draw


def anchors_of(source: Source, side: int, scenes: int = ANCHOR_SCENES) -> Array:
    random = np.random.default_rng(0)
    return fit_anchors(np.concatenate([source(random, side)[1] for _ in range(scenes)]))


def _learn(group: Group, job: TextJob) -> Outcome:
    learned, held = job.split()
    source = labelled_source(learned, job.side) if learned else Rendered()
    learner = Learner(anchors_of(source, job.side, min(ANCHOR_SCENES, 2 * job.steps)), group)
    first = int(group.sum(0 if group.rank else _resume(job, learner.network))[0])
    group.copy_first(learner.network)
    if first:
        group.note(f"Going on from the checkpoint at step {first:,}")
    canvas_side = job.side + -job.side % max(CELLS[-1])
    own = batches(source, canvas_side, BATCH, np.random.default_rng([group.rank, first]))
    with Ahead(islice(own, job.steps - first), QUEUED) as ready:
        for step, (pixels, truth) in _noted(enumerate(ready, first), job.steps, group):
            learner.step(pixels, truth, min((step + 1) / WARM_STEPS, 1, 1.5 * (1 - step / job.steps)))
            if (step + 1) % CHECKPOINT_STEPS == 0 and not group.rank:
                _save(job, learner.network, step + 1)
    outcome = Outcome(USUAL_THRESHOLD, False, None) if learned else Outcome(RENDERED_THRESHOLD, True, None)
    if group.rank:
        return outcome
    served = Served(learner.network).cpu().eval()
    if any(len(each.boxes) for each in held):
        outcome = _best_settings(served, held, job.side)
    settings = {"side": job.side, "threshold": outcome.threshold, "two_sizes": outcome.two_sizes}
    TextModel.publish(job.out, graph_of(served, "boxes", "scores"), **settings)
    (job.out / CHECKPOINT).unlink(missing_ok=True)
    return outcome


def _noted(
    steps: Iterator[tuple[int, tuple[Array, Truth]]], total: int, group: Group
) -> Iterator[tuple[int, tuple[Array, Truth]]]:
    start_s = noted_s = time.monotonic()
    for count, (step, batch) in enumerate(steps):
        now_s = time.monotonic()
        if count == 2:  # the first steps allocate
            start_s = now_s
        if count == FIRST_NOTE_STEPS or (count > FIRST_NOTE_STEPS and now_s - noted_s > NOTE_S):
            left_s, noted_s = (total - step) * (now_s - start_s) / (count - 2), now_s
            left = f"{left_s / 60:.0f} minutes" if left_s > 90 else f"{left_s:.0f} s"
            group.note(f"Step {step:,} of {total:,}: about {left} left")
        yield step, batch


def _save(job: TextJob, network: Yolo, step: int) -> None:
    """Without the optimizers' momenta, which come back within twenty steps."""
    state = {name: tensor.cpu().numpy() for name, tensor in network.state_dict().items()}
    with replacing(job.out / CHECKPOINT) as draft:
        write_arrays(draft, {**state, "job": job.mark(), "step": np.array([step])})


def _check_checkpoint(path: Path) -> None:
    with suppress(OSError, ValueError):
        if not path.exists() or {"job", "step"} <= read_arrays(path).keys():
            return
    raise InputError(f"{path} is not this command's checkpoint, and would be lost; name another folder")


def _resume(job: TextJob, network: Yolo) -> int:
    with suppress(OSError, ValueError, KeyError):
        state = read_arrays(job.out / CHECKPOINT, mapped=False)
        if np.array_equal(state["job"], job.mark()):
            network.load_state_dict({name: torch.tensor(state[name]) for name in network.state_dict()})
            return int(state["step"][0])
    return 0


@torch.no_grad()
def _best_settings(served: Served, held: Sequence[Labelled], side: int) -> Outcome:
    def predict(pixels: Array) -> list[Array]:
        return [output[0].numpy() for output in served(torch.from_numpy(pixels)[None])]

    pictures, tried = [open_picture(each.path, side) for each in held], []
    truths = [each.boxes * (picture.size * 2) for each, picture in zip(held, pictures, strict=True)]
    for two_sizes in (False, True):
        found = [lines_in(picture, predict, side, two_sizes) for picture in pictures]
        for threshold in THRESHOLDS:
            sure = (boxes[scores >= threshold] for boxes, scores in found)
            tried.append(Outcome(threshold, two_sizes, quality(zip(sure, truths, strict=True))))
    return max(
        tried, key=lambda each: (each.held_out.f1 if each.held_out else 0, -abs(each.threshold - USUAL_THRESHOLD))
    )
