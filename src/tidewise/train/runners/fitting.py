"""A job from start to end: the spec, the workers and shards, the bundle and its quality."""

import secrets
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import accumulate, count
from pathlib import Path
from tempfile import TemporaryDirectory

from tidewise._errors import InputError
from tidewise.contracts.addresses import is_loopback
from tidewise.contracts.arrays import read_arrays
from tidewise.contracts.checkpoint import DENSE, FOLDER, Checkpoint, checkpoints
from tidewise.contracts.model import Bundle
from tidewise.contracts.stores import mirror
from tidewise.data.stream.log import Log
from tidewise.scoring.scorer import Scorer
from tidewise.train.distributed.group import Group, launched, master_address, own_address
from tidewise.train.distributed.launching import run_workers
from tidewise.train.embedding.client import Contact, ShardClient
from tidewise.train.embedding.server import ParameterServer, staleness_of
from tidewise.train.embedding.shard import Shard
from tidewise.train.embedding.store import EmbeddingStore, LocalStore
from tidewise.train.export.bundle import bundle_of, with_int8
from tidewise.train.export.output import writing
from tidewise.train.export.quality import Quality, scored
from tidewise.train.export.retrieval import retrieval_quality
from tidewise.train.job import Job, Start, afresh, resumed
from tidewise.train.learner import Batch, Learner
from tidewise.train.loading import stepping
from tidewise.train.loading.loader import BatchLoader
from tidewise.train.loading.shuffling import FOLDER as SHUFFLED
from tidewise.train.loading.shuffling import for_one_run
from tidewise.train.loop.following import POLL_S, follow
from tidewise.train.loop.precision import with_precision
from tidewise.train.loop.trainer import Trainer
from tidewise.train.outcome import Outcome, StoppedError
from tidewise.train.recipes import MODELS, learner_of, recipe_of
from tidewise.train.runners.scheduler import Scheduler
from tidewise.train.settings import settings_of
from tidewise.train.specs.describing import scores_text, targets_text
from tidewise.train.specs.labels import OneClassError

LINEAR_MODELS = ("lr", "svm")
JUDGED_ROWS = 2048  # at a time
FOLLOWED_SAMPLE_ROWS = 100  # a spec is not inferred from fewer, while more may come


def fit(job: Job, launcher: Group | None = None) -> Outcome | None:
    """`launcher` gets text and progress as notes, and can ask for a stop.

    There is no outcome from following, from zero epochs, or for a `torchrun` process other than the first.
    """
    launcher = launcher or Group()
    scheduler = Scheduler(job, launcher)
    with scheduler.listening():
        return _fit(scheduler.job, launcher, scheduler)


def _fit(job: Job, launcher: Group, scheduler: Scheduler) -> Outcome | None:
    job.check()
    staleness_of(job.mode, job.staleness)
    first = not (launched() or [0])[0]
    apart = job.address or job.shards or job.mode != "sync" or scheduler.present or launched()
    if job.workers > 1 and job.model in LINEAR_MODELS and not apart:
        launcher.note(f"{job.model} is all table, so on one machine it learns fastest in one process, and does so")
        job = replace(job, workers=1)
    log = job.log(launcher.note)
    start = resumed(job, launcher.note) or (
        _once_there_are_rows(job, log, launcher) if job.follow else afresh(job, log)
    )
    if start is None:
        return None
    if job.model not in MODELS:  # learn now, and not after training, if a user's model cannot be exported
        learner_of(job.model, start.checkpoint.spec, settings_of(start.checkpoint.settings), 1).graph()
    with ExitStack() as stack:
        if first:
            stack.enter_context(writing(job.out, start.checkpoint.spec, job.spec, resuming=bool(start.folder)))
            stack.enter_context(for_one_run(job.out / SHUFFLED))
            announce(job, start.checkpoint, launcher.note)
        if job.epochs == 0:
            return None
        say = launcher.note if first else lambda _: None
        start = start._replace(checkpoint=with_precision(job, start.checkpoint, say))
        if launched():
            scheduler.tell(state="training")
            last = _under_a_launcher(job, start, launcher)
        elif not job.follow and (job.workers > 1 or job.address or job.shards or scheduler.seated):
            from tidewise.train.runners.elastic.supervisor import supervise

            whole = job.absolute()
            start = start._replace(folder=start.folder and whole.out / FOLDER / start.folder.name)
            last = supervise(whole, start, launcher, scheduler) if _shuffled(job, start, launcher) else None
        else:
            store: EmbeddingStore = LocalStore(settings_of(start.checkpoint.settings).table())
            if job.shards or job.address:
                store = stack.enter_context(stack.enter_context(_server(job, start)).client(0))
            trainer = Trainer(job, start, launcher, store)
            scheduler.tell(state="training")
            if job.follow:
                log.columns, log.partly, log.header = trainer.loader.columns, False, trainer.spec.header
                return follow(job, trainer, log, store, launcher)  # type: ignore[func-returns-value]
            last = None
            with suppress(InterruptedError):  # while shuffling
                last = trainer.run()
            del trainer, store  # the export needs the memory
        if first:
            mirror.pull(job.out / FOLDER)
        if last is None:
            where = f"at a checkpoint in {job.out}; go on with --resume" if checkpoints(job.out) else "before any step"
            raise StoppedError(f"stopped {where}")
        return conclude(job, last, launcher.note) if first else None


def announce(job: Job, checkpoint: Checkpoint, say: Callable[[str], None]) -> None:
    """Say what will be learned. A run that ends with no figures says now what others say beside those."""
    closing = [scores_text(checkpoint.spec), *checkpoint.findings] if job.follow or job.epochs == 0 else []
    for text in filter(None, [targets_text(checkpoint.spec), *closing]):
        say(text)


def _shuffled(job: Job, start: Start, launcher: Group) -> bool:
    """Make the copy that the workers share before any of them starts. False if asked to stop first."""
    checkpoint, seed = start.checkpoint, settings_of(start.checkpoint.settings).seed
    loader = BatchLoader(checkpoint.spec, 1, seed, job.held_share, launcher, job.teacher, job.out / SHUFFLED)
    with suppress(InterruptedError):
        loader.shuffle(loader.log(job.data), checkpoint.position)
        return True
    return False


def _under_a_launcher(job: Job, start: Start, launcher: Group) -> Path | None:
    """There is no Ray, so each worker also holds a shard."""
    if job.follow or job.address or job.shards or job.workers > 1:
        raise InputError(
            "torchrun and mpirun choose the workers; leave out --workers, --shards, --address and --follow"
        )
    return run_workers(job.placement(), launcher, _with_a_shard, job, start)[0]


def _with_a_shard(group: Group, job: Job, start: Start) -> Path | None:
    settings, staleness = settings_of(start.checkpoint.settings), staleness_of(job.mode, job.staleness)
    secret = group.gather(secrets.token_hex(16))[0]
    start = start._replace(checkpoint=group.gather(start.checkpoint)[0])  # all take the first machine's precision
    shared = staleness == 0 and is_loopback(master_address())
    with closing(Shard(settings.table(), group.rank, group.size, group.size, staleness, secret, shared)) as shard:
        addresses = group.gather(shard.listen(own_address(master_address())))
        client = ShardClient(Contact(addresses, secret, settings.dim, group.size, staleness), group.rank)
        last = Trainer(job, start, group, client).run()
        client.close()  # one that fails stays connected, so that no other goes on without it
        group.barrier()
    return last


def _server(job: Job, start: Start) -> ParameterServer:
    return ParameterServer(
        **settings_of(start.checkpoint.settings).table(),
        shards=job.shards or 1,
        mode=job.mode,
        staleness=job.staleness,
        address=job.address,
        trust_network=job.trust_network,
    )


def conclude(job: Job, last: Path, say: Callable[[str], None]) -> Outcome:
    """Export the best checkpoint, and judge the export itself. Held-out rows that are the latest are then learned."""
    final = Checkpoint.load(last, verify=False)
    folder = last.with_name(final.course.best or last.name)
    best = Checkpoint.load(folder, verify=folder != last)
    settings, towers = settings_of(best.settings), recipe_of(job.model).towers
    learner = learner_of(job.model, best.spec, settings, job.threads_each(1))
    learner.restore(read_arrays(folder / DENSE))
    scorer, quality = Scorer(job.out, bundle_of(job.out, best, learner.graph(), folder)), Quality()
    step = settings.batch if final.position.cut else JUDGED_ROWS
    loader = BatchLoader(best.spec, step, settings.seed, job.held_share, Group(), scratch=job.out / SHUFFLED)
    held = loader.validation(loader.log(job.validation or job.data), bool(job.validation), final.position)
    if held:
        earlier = loader.learned(loader.log(job.data), final.position)
        quality = retrieval_quality(scorer, held, earlier) if towers else scored(scorer, held)
    # A cluster's table may not fit in one process.
    if caught_up := bool(held and final.position.cut and not job.address):
        scorer = Scorer(job.out, _after_learning(job.out, best, folder, learner, held))
    bundle = scorer.bundle
    if held and not towers:
        exported = scored(scorer, held) if caught_up else quality
        bundle = with_int8(job.out, scorer, held, exported, say)
        quality.figures |= {name: loss for name, loss in exported.figures.items() if name.startswith("int8")}
    bundle.publish(job.out)
    ids = len(scorer.layers[bundle.embeddings[0]].rows) - 1
    return Outcome(final, bundle, ids, sum(len(batch.labels) for batch in held), quality, caught_up)


def _after_learning(out: Path, best: Checkpoint, folder: Path, learner: Learner, held: Sequence[Batch]) -> Bundle:
    """The checkpoint stays as it is, so that a run which goes on from it can still be judged."""
    store = LocalStore(settings_of(best.settings).table())
    store.load(folder)
    for batch in held:
        stepping.learn(learner, store, batch, best.spec.fields, Group())
    with TemporaryDirectory(dir=out, prefix=".draft") as tables:
        store.save(Path(tables))
        bundle = bundle_of(out, best, learner.graph(), Path(tables))
    return bundle.model_copy(update={"rows_learned": bundle.rows_learned + sum(len(batch.labels) for batch in held)})


def _once_there_are_rows(job: Job, log: Log, launcher: Group) -> Start | None:
    """Wait until a growing log has enough to infer a spec from. None if asked to stop first."""
    needed = 1 if job.spec else FOLLOWED_SAMPLE_ROWS
    for attempt in count():
        try:
            if any(rows >= needed for rows in accumulate(map(len, log.blocks()))) or log.closed:
                return afresh(job, log)
        except OneClassError:
            if log.closed:
                raise
        if not attempt:
            launcher.note(
                f"Waiting for {'rows' if job.spec else f'{needed} rows, with labels that differ,'} in {job.data}"
            )
        if launcher.stopping.wait(POLL_S):
            break
    return None
