"""`FitRunner`: what lasts from one `fit` of a Trainer to the next, and making a session for each of them."""

import copy
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from treadle._checkpoint.hashing import on_main_sharing_hashing
from treadle._checkpoint.sources import KeptWeightsIndex, StoredWeights, is_label, read_weights_and_extras
from treadle._data.feeds import Feed, feed_for
from treadle._data.sampling.samplers import with_copied_samplers
from treadle._engine import usage_checks
from treadle._engine.conditions import Conditions
from treadle._engine.diagnostics import dry_run
from treadle._engine.diagnostics.trial import refuse_iterators, training_undone
from treadle._engine.interrupts.signals import close_at_exit
from treadle._engine.loop import training_loop
from treadle._engine.micro_batch import MicroBatchSize
from treadle._engine.plan import FitOptions, FitPlan, checkpoint_to_branch_from
from treadle._engine.progress import Length, Row
from treadle._engine.run_record import Report, RunRecord
from treadle._engine.run_seed import RunSeed
from treadle._engine.saving import SavePolicy
from treadle._engine.session import FitSession
from treadle._engine.stored_state import stored_progress
from treadle._engine.trainer_state import TrainerState
from treadle._logging.run_logger import RunLogger
from treadle._remote import reading
from treadle._remote.location import local_path, locate
from treadle._run.metadata import default_folder
from treadle._run.probe import current_probe
from treadle._scoring.best_tracker import BestTracker
from treadle._scoring.evaluation import Evaluator
from treadle._scoring.prediction_seeds import PredictionSeeds
from treadle._step.model_calls import restoring_vars
from treadle._step.strategy import Strategy
from treadle._urls import as_url
from treadle._watchdog import Watchdog
from treadle.callbacks import Loop, MLflow, WandB
from treadle.errors import SettingError

Loader = Iterable[Any]
"""A `DataLoader`, or any other iterable of batches."""

ValidationLoaders = Loader | Mapping[str, Loader] | None
"""One loader, several by name, or none."""


class StateMaker(Protocol):
    """`assembly.make_state`, with the model, the optimizers and the settings filled in."""

    def __call__(self, best_tracker: BestTracker, seed: RunSeed, *, callbacks: Iterable[object]) -> TrainerState: ...


@dataclass(kw_only=True)
class FitRunner:
    """Starts each `fit` and each dry run of one Trainer."""

    trainer: Loop
    """What the callbacks are given."""
    strategy: Strategy
    conditions: Conditions
    evaluator: Evaluator
    seed: RunSeed
    micro_batch: MicroBatchSize
    save_policy: SavePolicy
    run_dir: Path | None
    info: Mapping[str, object]
    logger: RunLogger
    """That of the running or the last `fit`."""
    make_report: Callable[[Path, RunLogger], Report]

    state: TrainerState | None = field(default=None, init=False)
    """None for a Trainer without an optimizer."""
    session: FitSession | None = field(default=None, init=False)
    """The running `fit`, which methods such as `trainer.stop` and `trainer.save` act on."""
    train_feed: Feed | None = field(default=None, init=False)
    """The next `fit` reuses the feeds, which know how far their samplers have come."""
    _val_feeds: dict[str, Feed] = field(default_factory=dict, init=False)
    _close_open_loop: Callable[[], None] | None = field(default=None, init=False)
    _seed_fetched_for: Path | None = field(default=None, init=False)
    """The run in a store whose seed is known, so that evaluating does not ask the store each time."""
    _unfinished_stage: tuple[Path, Length] | None = field(default=None, init=False)
    """The run and the length of the last `fit`, if its time limit has paused it."""

    def prepare_training(self, make_state: StateMaker, best_tracker: BestTracker, callbacks: Iterable[object]) -> None:
        self._make_state = make_state
        self._callbacks = list(callbacks)
        self.state = make_state(best_tracker, self.seed, callbacks=self._callbacks)

    def require_state(self) -> TrainerState:
        if self.state is None:
            raise SettingError("The Trainer needs an optimizer to fit: Trainer(model, optimizer, ...).")
        return self.state

    def start_fit(
        self, train: Loader, val: ValidationLoaders, options: FitOptions
    ) -> Generator[FitSession, None, None]:
        """Return the training loop, as a generator that trains one step each time that it is advanced."""
        state = self.require_state()
        if self._close_open_loop:  # an earlier `fit_steps` or `fit_epochs` may have been left unfinished
            self._close_open_loop()
        probe = current_probe.get()  # None, unless `treadle.verify` is recording this fit
        if probe:
            self.run_dir = probe.folder
        plan = self._make_plan(train, val, options)
        loop = self._run_session(state, plan)
        self._close_open_loop = close_at_exit(loop)
        return probe.follow(self.trainer, state, train, loop) if probe else loop

    def dry_run(self, train: Loader, val: ValidationLoaders, options: FitOptions) -> Row:
        """Fit for a few steps in a temporary folder, undo that, and return the row of the history that it gave."""
        world = self.strategy.world
        refuse_iterators(self.require_state())
        with dry_run.temporary_run_folder(self.run_dir, world) as folder, training_undone(self.require_state()):
            with self._as_new_trainer_in(folder) as state:
                plan = self._make_plan(with_copied_samplers(train), val, dry_run.dry_run_options(options))
                if plan.from_checkpoint and plan.is_reached(stored_progress(plan.from_checkpoint)):
                    raise SettingError(
                        f"{plan.from_checkpoint} has run {plan.length} already, so the branch has no step to try. "
                        "A branch's length counts from its parent's start."
                    )
                dry_run.run_few_steps(plan, self._run_session(state, plan))
                row = dict(state.progress.history[-1])
            self.logger.log_message(world.on_main(lambda: dry_run.describe_dry_run(folder, row)))
        return row

    def trial_feed(self, train: Loader) -> Feed:
        """Return a feed for training that will be undone."""
        self.resolve_seed()
        feed = self.make_feed(with_copied_samplers(train), self.seed.value, training=True)
        self.micro_batch.apply_requested(feed)
        return feed

    def make_feed(self, loader: Loader, seed: int, *, training: bool, previous: Feed | None = None) -> Feed:
        return feed_for(loader, seed, self.strategy.world, self.conditions.device, training=training, previous=previous)

    def resolve_seed(self, parent: Path | None = None) -> None:
        """Take up a stored run's seed, its parent's, or that of `treadle.seed`. During a fit the seed stays."""
        if self.session is None and (self.run_dir is None or self.run_dir != self._seed_fetched_for):
            self.seed.resolve(self.run_dir, parent)
            self.evaluator.seed = self.seed.value
            self._seed_fetched_for = self.run_dir if self.run_dir and locate(self.run_dir) else None

    def read_weights(self, source: str | Path, live: KeptWeightsIndex | None, downloads: ExitStack) -> StoredWeights:
        """Read what `trainer.load` was given.

        Args:
            live: What the running fit has kept so far.
            downloads: What is fetched from a store stays on the disk until this closes.
        """
        run = self.run_dir
        path = local_path(source)
        has_label = is_label(source, live)
        is_own = run is not None and (has_label or (path.is_relative_to(run) and not as_url(source)))
        world = self.strategy.world
        is_downloaded = False
        if self.session and is_own:  # the store may be behind rank 0's folder
            if not self.session.remote.is_on_one_disk:
                return world.on_main(partial(read_weights_and_extras, source, run, live))
        elif run and has_label and locate(run):
            run = downloads.enter_context(reading.fetched(run, reading.weights(str(source))))
            is_downloaded = True
        elif not has_label and locate(path):
            source = downloads.enter_context(reading.fetched(path, reading.weights()))
            is_downloaded = True
        read = partial(read_weights_and_extras, source, run, live, deferred=self.strategy.is_sharded)
        if self.strategy.is_sharded and not is_downloaded:  # rank 0 finds the tensors, and each rank reads its rows
            return on_main_sharing_hashing(world, read)
        return read()

    def watchdog(self) -> Watchdog:
        """Return a context that reports a stall outside of a session."""
        return Watchdog(self.strategy.world, self.strategy.objective.model, self.logger.log_to_file)

    def _make_plan(self, train: Loader, val: ValidationLoaders, options: FitOptions) -> FitPlan:
        """Wrap each loader in a feed, which can give its batches from any position, and check the options."""
        started_at = time.monotonic()
        usage_checks.check_validation_loaders(val)
        seed_before = self.seed.value
        self._seed_fetched_for = None
        self.resolve_seed(checkpoint_to_branch_from(options))
        if self.seed.value != seed_before:  # the last fit's feeds would go on with the old seed
            self.train_feed = None
            self._val_feeds = {}
        make_feed = partial(self.make_feed, seed=self.seed.value)
        with self.watchdog():  # a sampler's first draw may hang
            self.train_feed = make_feed(train, training=True, previous=self.train_feed)
            self._val_feeds = {
                name: make_feed(loader, training=False, previous=self._val_feeds.get(name))
                for name, loader in _by_name(val).items()
            }
            return FitPlan(self.train_feed, self._val_feeds, options, started_at)

    def _run_session(self, state: TrainerState, plan: FitPlan) -> Generator[FitSession, None, None]:
        if self._is_stage_after_pause(plan):
            self.logger.log_message("This fit is left for later, since the time limit has paused the one before it.")
            return
        self.logger = RunLogger(self.logger.terminal)
        if self.run_dir is None:
            self.run_dir = self._make_default_run_dir()
        folder = self.run_dir
        self.session = session = FitSession(
            trainer=self.trainer,
            state=state,
            plan=plan,
            evaluator=self.evaluator,
            record=RunRecord(folder, state, plan, self.logger, self.info, make_report=self.make_report),
            conditions=self.conditions,
            micro_batch=self.micro_batch,
            save_policy=self.save_policy,
        )
        try:
            yield from training_loop(session)
        finally:
            self.session = None
            self._unfinished_stage = (folder, plan.length) if session.ran_out_of_time else None

    def _is_stage_after_pause(self, plan: FitPlan) -> bool:
        """A script that trains in stages must not begin the next one while the last is unfinished."""
        if self._unfinished_stage is None:
            return False
        folder, length = self._unfinished_stage
        is_longer = plan.length.unit != length.unit or plan.length.amount > length.amount
        return folder == self.run_dir and is_longer

    def _make_default_run_dir(self) -> Path:
        name = type(self.strategy.objective.model).__name__.lower()
        folder = self.strategy.world.on_main(lambda: default_folder(name))
        self.logger.resume_hint = f"To resume it, pass run_dir={str(folder)!r} to the Trainer."
        self.logger.log_message(f"This run is saved in {folder}. {self.logger.resume_hint}")
        return folder

    @contextmanager
    def _as_new_trainer_in(self, folder: Path) -> Iterator[TrainerState]:
        """Serve a quiet new run in `folder`, without experiment trackers, and afterwards the Trainer's own again."""
        best_tracker = copy.deepcopy(self.require_state().best_tracker)
        callbacks = [callback for callback in self._callbacks if not isinstance(callback, (MLflow, WandB))]
        with restoring_vars([self, self.evaluator], ()):
            self.run_dir = folder
            self.logger = RunLogger(None)
            self.train_feed = None
            self._val_feeds = {}
            self.seed = copy.copy(self.seed)
            self.evaluator.prediction_seeds = PredictionSeeds()
            self.state = self._make_state(best_tracker, self.seed, callbacks=callbacks)
            yield self.state


def _by_name(val: ValidationLoaders) -> Mapping[str, Loader]:
    if val is None:
        return {}
    return val if isinstance(val, Mapping) else {"val": val}
