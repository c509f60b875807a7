"""A study in a folder: what it searches, its trials, and which of those are running. Many processes may share one."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import optuna
from filelock import FileLock, lock_descriptor
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState

from tidewise._errors import InputError
from tidewise.contracts.durable import replacing
from tidewise.train.tuning.journal import Journal
from tidewise.train.tuning.ranges import Read, Space, covers, distribution, holds, nearest

JOURNAL, NAME, VERSION = "study.jsonl", "tidewise", 2
"""In version 1 the objective is always a model, and the ranges are among the terms."""
LOCK, RUNNING = ".study", ".running"
NO_RANGE = "there is nothing to tune; name a range with --vary, such as --vary lr=0.01..0.3"
AFRESH = "to start afresh, choose another --out"


@dataclass(frozen=True)
class Definition:
    """What a command asks of a study."""

    directions: Sequence[Literal["minimize", "maximize"]]
    terms: Mapping[str, Any]
    """What may not change within a study, by the name that an error gives it."""
    varied: Mapping[str, str]
    """The ranges of `--vary`."""
    read: Read
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of settings that are not searched. The first trial has these too."""
    usual: Mapping[str, str] = field(default_factory=dict)
    """More ranges for a new study. It keeps them, whatever a later release would choose."""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else a new study keeps."""

    def space(self, ranges: Mapping[str, str]) -> Space:
        return {name: distribution(name, text, self.read) for name, text in ranges.items()}


class Study:
    """`discard` removes what a trial left in its folder.

    A study that has no result has nothing to lose, so it begins again, unless this process is `joining` a run of it.
    That lets a user mend a command or a range that made every trial fail.
    """

    def __init__(self, out: Path, asked: Definition, discard: Callable[[Path], None], joining: bool = False) -> None:
        self.out, self._asked, self._discard = out, asked, discard
        asked.space(asked.varied)
        if not (asked.usual or asked.varied or (out / JOURNAL).exists()):
            raise InputError(NO_RANGE)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            out.mkdir(parents=True, exist_ok=True)
            (out / LOCK).touch()
        except OSError as error:
            raise InputError(f"cannot write {out}: {error.strerror}") from error
        self.lock = FileLock(out / LOCK)
        with self.lock:
            if not (self._load() and (joining or self.running() or self.kept())):
                self._begin()
            self._check_terms()
            self._widen()
            self.space = asked.space(self.attributes["space"])

    @property
    def attributes(self) -> dict[str, Any]:
        return self.optuna.user_attrs

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self.optuna.get_trials(deepcopy=False, states=states or None)

    def finished(self) -> list[FrozenTrial]:
        """A trial that was interrupted does not count, and is run again."""
        return [each for each in self.trials() if each.values or _failed(each)]

    def kept(self) -> list[FrozenTrial]:
        """Those whose folders stay: the best one or, with two values to a trial, the frontier from cheapest to best."""
        if len(self.optuna.directions) > 1:
            return sorted(self.optuna.best_trials, key=lambda each: each.values[-1])
        whole = [each for each in self.trials(TrialState.COMPLETE) if "pruned" not in each.user_attrs]
        sign = -1 if self.optuna.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        return sorted(whole, key=lambda each: sign * each.values[0])[:1]

    def folder(self, number: int) -> Path:
        return self.out / f"trial-{number}"

    def running(self) -> int:
        """How many trials are. One whose process is gone is queued again. The caller has the lock."""
        count = 0
        for each in self.trials(TrialState.RUNNING):
            try:
                with self.holding(each.number):
                    self.optuna.tell(each.number, state=TrialState.FAIL)
                    self.optuna.enqueue_trial({**each.system_attrs.get("fixed_params", {}), **each.params})
                    self.discard(each.number)
            except BlockingIOError:
                count += 1
        return count

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """Show other processes that the trial is running, for as long as this one lives."""
        self.folder(number).mkdir(exist_ok=True)
        with (self.folder(number) / RUNNING).open("w") as lock:
            if not lock_descriptor(lock.fileno(), blocking=False):
                raise BlockingIOError(f"trial {number} is running")
            yield

    def discard(self, number: int) -> None:
        (self.folder(number) / RUNNING).unlink(missing_ok=True)
        self._discard(self.folder(number))

    def _load(self) -> bool:
        """False if the folder has no study yet."""
        path = self.out / JOURNAL
        try:
            storage = JournalStorage(Journal(path, self.lock))
        except InputError:
            raise
        except (LookupError, ValueError, TypeError, AssertionError) as error:
            raise InputError(f"{path} has a record that Optuna cannot read: {error!r}; {AFRESH}") from error
        if (names := optuna.get_all_study_names(storage)) not in ([], [NAME]):
            raise InputError(f"{path} is not a study of tidewise tune, and would be lost; choose another --out")
        if not names:
            return False
        self.optuna = optuna.load_study(study_name=NAME, storage=storage)
        if (version := self.attributes.get("terms", {}).get("version", VERSION)) not in (1, VERSION):
            raise InputError(f"{path} has format version {version!r}; upgrade Tidewise to open it")
        described = all(isinstance(self.attributes.get(name), dict) for name in ("terms", "space"))
        for each in self.finished():
            if not (described and _is_whole(each, self.attributes["space"], len(self.optuna.directions))):
                part = f"trial {each.number}" if described else "its ranges or its terms"
                raise InputError(f"{path} has a damaged record of {part}; restore the file, or {AFRESH}")
        return described

    def _begin(self) -> None:
        asked = self._asked
        if not (ranges := {**asked.usual, **asked.varied}):
            raise InputError(NO_RANGE)
        with self._replacing({**asked.attributes, "space": ranges}) as study:
            study.enqueue_trial(nearest(asked.space(ranges), asked.defaults))

    def _check_terms(self) -> None:
        stored = self.attributes["terms"]
        for name, term in self._asked.terms.items():
            if stored.get(name) != term:
                other = "other data" if name == "data" else f"another {name}"
                raise InputError(f"the study in {self.out} has {other}; {AFRESH}")

    def _widen(self) -> None:
        """Optuna refuses new choices within a study, so the trials are copied to one that has the wider ranges."""
        asked, before = self._asked, self.attributes["space"]
        old, new = asked.space(before), asked.space(ranges := {**before, **asked.varied})
        if new == old:
            return
        for name, text in asked.varied.items():
            if name in old and not covers(new[name], old[name]):
                raise InputError(
                    f"--vary {name}={text} leaves out part of the study's {before[name]}, and a range can only be"
                    f" widened; {AFRESH}"
                )
            if name not in old and not (name in asked.defaults and holds(new[name], asked.defaults[name])):
                had = f"had {asked.defaults[name]}" if name in asked.defaults else "had no value for it"
                raise InputError(f"--vary {name}={text} leaves out the earlier trials, which {had}; {AFRESH}")
        if self.running():
            raise InputError(f"the study in {self.out} has trials running; stop it before you widen its ranges")
        trials = self.trials()
        with self._replacing({**self.attributes, "space": ranges}) as study:
            study.add_trials(_moved(each, new, asked.defaults) for each in trials)

    @contextmanager
    def _replacing(self, attributes: Mapping[str, Any]) -> Iterator[optuna.Study]:
        """A new study, which takes the journal's place whole or not at all."""
        with replacing(self.out / JOURNAL) as draft, warnings.catch_warnings(action="ignore"):
            storage = JournalStorage(Journal(draft, self.lock))
            study = optuna.create_study(storage=storage, study_name=NAME, directions=self._asked.directions)
            for name, value in {**attributes, "terms": {"version": VERSION, **self._asked.terms}}.items():
                study.set_user_attr(name, value)
            yield study
        self._load()


def _failed(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.FAIL and {"failure", "seconds"} <= trial.user_attrs.keys()


def _is_whole(trial: FrozenTrial, ranges: Mapping[str, str], directions: int) -> bool:
    """Optuna checks a trial's numbers when it is told them, and not when it reads them back."""
    numbers: list[Any] = [*(trial.values or ()), trial.user_attrs.get("seconds")]
    settings = (trial.distributions[name].to_internal_repr(trial.params[name]) for name in ranges)
    with suppress(KeyError, TypeError, ValueError):
        return all(map(math.isfinite, [*numbers, *settings])) and len(trial.values or ()) in (0, directions)
    return False


def _moved(trial: FrozenTrial, space: Space, defaults: Mapping[str, Any]) -> FrozenTrial:
    """With its settings as a point of a wider space."""
    moved = copy.deepcopy(trial)
    if trial.params:
        moved.params = nearest(space, {**defaults, **trial.params})
        moved.distributions = {name: space[name] for name in moved.params}
    if "fixed_params" in trial.system_attrs:
        moved.system_attrs["fixed_params"] = nearest(space, trial.system_attrs["fixed_params"])
    return moved
