"""The trainer. Its loop is `_loop`, at the end of the public methods."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn

from treadle._checkpoint.sources import read_stored
from treadle._checkpoint.weights import unwrapped
from treadle._data.batch import Replayed
from treadle._data.feeds import Feed, feed_for, replayed
from treadle._data.sampling.order import untouched
from treadle._distributed.devices import find_device, join_world
from treadle._engine import assembly, determinism, usage_checks
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.tracker import RunChanges, search_of
from treadle._engine.changes.variables import Variables
from treadle._engine.diagnostics import lr_finder
from treadle._engine.interrupts.signals import closing_at_exit
from treadle._engine.kept_weights import KeptWeights, load_with_variables
from treadle._engine.loop_phases import LoopPhases
from treadle._engine.plan import FitOptions, FitPlan, Interval, Progress
from treadle._engine.resume.data_signature import DataSignature
from treadle._engine.resume.script_signature import ScriptSignature
from treadle._engine.run_seed import RunSeed
from treadle._engine.session import FitSession
from treadle._engine.trainer_state import TrainerState
from treadle._logging.pictures import Picture
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import Terminal
from treadle._run.metadata import default_folder
from treadle._run.probe import current_probe
from treadle._scoring.best_tracker import BestTracker, Monitor
from treadle._scoring.evaluation import Evaluator
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.objective import Objective
from treadle._step.train_eval_modes import TrainingMode
from treadle._version import __version__
from treadle._watchdog import Watchdog
from treadle.errors import SettingError, whole_number

Row = dict[str, float]


class Trainer:
    """Trains `model` in place. Run the same script on the same `run_dir` again, and it resumes.

    Args:
        optimizer: a torch optimizer, a list or dict of them, or a function from the model to those.
        loss: `loss(output, target)`, for `(input, target)` batches.
        objective: in place of `loss`: `objective(model, batch)` gives a loss, named terms or a `Result`.
        update: replaces the update: `update(model, batch, optimizer)` steps, and returns what an objective would.
        metrics: by name: ours, torchmetrics objects, or functions of all the outputs and targets.
        schedule: one of `treadle.schedules`, a list of them, or a function from the step to a factor on the rate.
        monitor: the history's values that best weights are kept for; by default the first validation loss.
        seed: decides order, augmentation and dropout. By default a stored run's own, or that of `treadle.seed`, or 0.
        checkpoint_every: steps (`200`), epochs (`"2epochs"`) or time (`"5min"`).
        micro_batch: the most samples in one forward pass. The update is still that of the whole batch.
        clip: the largest norm of the gradient.
        ema: the decay of an average of the weights, which is also validated, as `val_ema`.
        halve_on_oom: when the device runs out of memory, halve the micro-batch and go on.
        parallel: with several processes, replicate the model (`"ddp"`) or shard it (`"fsdp"`).
        compile: compile the model with its objective; `"graphs"` also replays its kernels as CUDA graphs.
        deterministic: `False` gives up exact resumes on a GPU for its fastest kernels.
        settings: your own settings that shape the result. They are recorded, and compared at a resume.
        info: anything else for `run.json`.
    """

    @usage_checks.with_advice
    def __init__(
        self,
        model: nn.Module,
        optimizer: Any = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        objective: Callable[[Any, Any], Any] | None = None,
        update: Callable[[Any, Any, Any], Any] | None = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Iterable[Any] = (),
        schedule: Any = None,
        monitor: Monitor = None,
        seed: int | None = None,
        run_dir: str | Path | None = None,
        checkpoint_every: int | str = "1min",
        micro_batch: int | None = None,
        halve_on_oom: bool = False,
        clip: float | None = None,
        ema: float | None = None,
        precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32",
        device: str | torch.device | None = None,
        parallel: Literal["ddp", "fsdp"] = "ddp",
        sync_batchnorm: bool = False,
        compile: bool | Literal["graphs"] = False,
        deterministic: bool = True,
        settings: Mapping[str, Any] | None = None,
        info: Mapping[str, Any] | None = None,
        quiet: bool = False,
    ) -> None:
        usage_checks.check_kinds(optimizer, metrics, callbacks, loss=loss, objective=objective, update=update)
        assembly.check_combination(
            update, parallel, precision, micro_batch=micro_batch, halve_on_oom=halve_on_oom, compile=compile
        )
        self._model = unwrapped(model)
        self.device = find_device(device)
        self.run_dir = None if run_dir is None else Path(run_dir).expanduser()
        self._info = info or {}
        self._kernels = partial(determinism.kernels, deterministic=deterministic, precision=precision)
        self._micro_batch = None if micro_batch is None else whole_number("micro_batch", micro_batch, 1)
        self._checkpoint_every = Interval.parse("checkpoint_every", checkpoint_every, timed=True)
        self._world = join_world(self.device)
        self._run_seed = RunSeed(seed, self._world)
        if sync_batchnorm:
            assembly.synchronise_batchnorm(self.model, self._world, on_cuda=self.device.type == "cuda")
        self._objective = Objective(self.model, model, loss, objective, precision, self.device)
        if compile:
            self._objective.compile_for_training(graphs=compile == "graphs")
        self._strategy = assembly.make_strategy(self._objective, self._world, parallel, has_own_update=bool(update))
        self._conditions: dict[str, Any] = {
            "device": self.device.type,
            "processes": self._world.size,
            "torch": torch.__version__,
            "treadle": __version__,
        }
        self._conditions |= {"precision": precision, "micro_batch": self._micro_batch, "deterministic": deterministic}
        self._conditions |= {"parallel": parallel, "sync_batchnorm": sync_batchnorm, "compile": compile}
        self._evaluator = Evaluator(self._strategy, metrics or {}, self._seed, self._micro_batch)
        self._best_tracker = BestTracker(
            monitor, {name: m.higher_is_better for name, m in self._evaluator.new_accumulator().metrics.items()}
        )
        self._terminal = Terminal() if self._world.is_main and not quiet else None
        self._logger = RunLogger(self._terminal)
        self._state: TrainerState | None = None
        self._session: FitSession | None = None
        self._feed: Feed | None = None
        self._val_feeds: dict[str, Feed] = {}
        self._close_loop: Callable[[], Any] = lambda: None
        self._weights: KeptWeights | None = None
        if optimizer is not None:
            updater = assembly.make_updater(self._strategy, optimizer, update, clip, ema)
            updater.can_retry = halve_on_oom and self._world.size == 1  # the others would be left in a collective
            schedules = assembly.make_schedules(schedule, updater.optimizers, self._best_tracker.monitored)
            hooks = CallbackList(schedules, callbacks)
            content = DataSignature(self._world)
            script = ScriptSignature(
                self._objective, update, updater, hooks, self._run_seed, content, dict(settings or {})
            )
            changes = RunChanges(self._objective, update, updater.optimizers, hooks)
            changes.adopt_outside_layers()
            mode = TrainingMode(self._model)
            self._state = TrainerState(
                self._strategy, updater, schedules, hooks, self._best_tracker, script, changes, mode
            )
            self._weights = KeptWeights(self._state)
            hooks.after_each = self._weights.end_hook

    def fit(self, train: Any, val: Any = None, **options: Unpack[FitOptions]) -> list[Row]:
        """Train for `epochs=` or `steps=` in all, and give the history. `val` is a loader, or a dict of them."""
        for _ in self._start(train, val, options):
            pass
        return self.history

    def fit_steps(self, train: Any, val: Any = None, **options: Unpack[FitOptions]) -> Generator[Row, None, None]:
        """`fit`, yielding each step's values. Leaving the loop saves the run."""
        with closing(self._start(train, val, options)) as steps:
            for session in steps:
                session.train_metrics.settle()
                yield {"step": self.step, **session.train_metrics.latest}

    def fit_epochs(self, train: Any, val: Any = None, **options: Unpack[FitOptions]) -> Generator[Row, None, None]:
        """`fit`, yielding each new row of the history. Leaving the loop saves the run."""
        with closing(self._start(train, val, options)) as steps:
            yield from (dict(self._progress.history[-1]) for _ in steps if self._progress.has_row)

    def evaluate(self, loader: Any, *, intervals: bool | Collection[str] = False) -> dict[str, Any]:
        """The loss, the metrics and the number of `samples`, for the model as it is.

        `intervals` adds a 95% interval, as `NAME_low` and `NAME_high`, to each metric or to those named.
        """
        self._settle_seed()
        with self._passing_over(loader, self._seed) as feed:
            return self._evaluator.evaluate(feed, intervals=[intervals] if isinstance(intervals, str) else intervals)

    def predict(self, loader: Any, forward: Callable[[Any, Any], Any] | None = None) -> Any:
        """Every output, on the CPU and in data set order. `forward(model, batch)` replaces `model(batch[0])`."""
        self._settle_seed()
        caller = self._trainable().callbacks.running if self._session else None
        seed = self._evaluator.prediction_seeds.next_seed(self._evaluator.seed, self.step, caller)
        with self._passing_over(loader, seed) as feed:
            return self._evaluator.predict(feed, forward, seed)

    def load(self, source: str | Path, *, strict: bool = True) -> None:
        """Put weights into the model: `"best"`, `"last"`, `"ema"`, a kept label, or a file, checkpoint or run."""
        live = self._world.on_main(self._session.checkpoint_writer.written) if self._session else None
        read = partial(read_stored, source, self.run_dir, live)
        if self._weights is None:
            variables = Variables(partial(search_of, self._objective, []), self.device)
            left = load_with_variables(self.model, read(), source, variables, strict=strict, only_tensors=False)
        elif self._session:
            is_over = self._session.plan.is_over(self._progress)
            left = self._weights.load_in_fit(source, read, strict=strict, is_over=is_over)
        else:
            left = self._weights.load(read(), source, strict=strict, only_tensors=False)
        if left:
            self.print(f"{source} has no weights that fit {', '.join(left[:6])}{' and more' if left[6:] else ''}.")

    def averaged(self) -> AbstractContextManager[None]:
        """Within this context the model holds the live EMA of its weights, and after it its own weights again."""
        return self._weight_access().averaged()

    def replay(self, train: Any, step: int) -> Replayed:
        """The `batch` of any step, from 1, as it was augmented; with its samples' `indices` and `names`."""
        self._run_seed.settle(self.run_dir, is_alone=True)
        return replayed(train, self._seed, whole_number("step", step, 1), self._feed)

    def find_rate(self, train: Any, *, low: float = 1e-6, high: float = 10.0, steps: int = 100) -> lr_finder.RateTest:
        """Try rising rates, and suggest a `rate` for the optimizer's first group. Everything is left as it was."""
        self._settle_seed()
        feed = feed_for(untouched(train), self._seed, self._world, self.device, training=True)
        feed.micro_batch = self._micro_batch
        return lr_finder.range_test(self, self._trainable(), feed, self._seed, low, high, steps)

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if model is not self._model:
            raise SettingError("A Trainer keeps its model. Change that in place, or make another Trainer.")

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list or dict of them, as it was given."""
        return self._state.updater.optimizers.given if self._state else None

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        if optimizer is not self.optimizer:
            raise SettingError("A Trainer keeps its optimizer. Change or add param_groups, or make another Trainer.")

    @property
    def step(self) -> int:
        """The updates attempted so far."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The epochs completed so far."""
        return self._progress.epoch

    @property
    def share(self) -> float:
        """How much of the run is done, from 0 to just under 1, as the schedules see it."""
        return self._running("share").plan.clock(self._progress).share

    @property
    def history(self) -> list[Row]:
        return [dict(row) for row in self._progress.history]

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that should print and write."""
        return self._world.is_main

    def higher_is_better(self, name: str) -> bool:
        return self._best_tracker.higher_is_better(name)

    def print(self, text: str) -> None:
        """Show a line once, whatever the number of processes, and keep it in the run's log."""
        self._logger.say(text)

    def add_picture(self, name: str, image: Any) -> None:
        """Keep a Pillow image, or uint8 of shape (height, width, 3), in the run and in TensorBoard, at this step."""
        self._running("add_picture")
        if self._logger.logs:
            self._logger.picture(self.step, Picture.encoded(name, image))

    def stop(self, reason: str = "stopped by request") -> None:
        """Ask for the run to end at this step's save point. It stays stopped until the user asks for more."""
        self._running("stop").stop_request = reason or "stopped by request", self._trainable().callbacks.current

    def save(self) -> None:
        """Ask for a checkpoint at this step's save point."""
        self._running("save").wants_save = True

    def keep_weights(self, label: str) -> None:
        """Keep the weights as they are now for `load(label)`, in place of any that had the label."""
        checkpoint_writer = self._running("keep_weights").checkpoint_writer
        self._weight_access().keep(checkpoint_writer, [label])

    def drop_weights(self, label: str) -> None:
        checkpoint_writer = self._running("drop_weights").checkpoint_writer
        self._weight_access().drop(checkpoint_writer, label)

    def _loop(self, state: TrainerState, plan: FitPlan) -> Generator[FitSession, None, None]:
        with self._open_session(state, plan) as phases:
            session, progress = phases.session, state.progress
            if plan.is_behind(progress):
                return plan.note_script_is_behind()
            if plan.validates_start(progress):
                phases.add_row()
            with closing(plan.train.epochs(progress.epoch, progress.batch)) as batches:
                while not plan.is_over(progress):
                    batch = phases.train_step(batches)
                    if batch.ends_epoch or plan.validates(progress):
                        phases.add_row()
                    leaving = False
                    try:
                        yield session
                    except GeneratorExit:
                        leaving = True
                    self._weight_access().end_hook()
                    # The one save point: no phase is half done, and every process is at the same step.
                    leaving = session.sync_decisions(leaving=leaving)
                    if session.wants_save and not plan.is_over(progress):
                        session.save()
                        self._logger.add_time("saving")
                        if leaving:
                            return
            if not progress.has_row:  # stopped within an epoch
                phases.add_row()
            if not progress.ended:
                phases.call_on_end()
            session.finish()
            self._logger.summary(progress.history, self._best_tracker.best, next(iter(plan.val), "train"))

    def _start(self, train: Any, val: Any, options: FitOptions) -> Generator[FitSession, None, None]:
        state, probe = self._trainable(), current_probe.get()
        usage_checks.check_validation(val)
        self._close_loop()
        self.run_dir = probe.folder if probe else self.run_dir
        if self._settle_seed():
            self._feed, self._val_feeds = None, {}
        sets = {} if val is None else val if isinstance(val, Mapping) else {"val": val}
        read = partial(feed_for, seed=self._seed, world=self._world, device=self.device, training=False)
        with Watchdog(self._world, self.model, self._logger.note):  # a sampler's first draw may hang
            self._feed = read(train, training=True, previous=self._feed)
            self._val_feeds = {name: read(each, previous=self._val_feeds.get(name)) for name, each in sets.items()}
            loop = self._loop(state, FitPlan(self._feed, self._val_feeds, options))
        self._close_loop = closing_at_exit(loop)
        return probe.follow(self, state, train, loop) if probe else loop

    def _trainable(self) -> TrainerState:
        if self._state is None:
            raise SettingError("The Trainer needs an optimizer to fit: Trainer(model, optimizer, ...).")
        return self._state

    @contextmanager
    def _open_session(self, state: TrainerState, plan: FitPlan) -> Iterator[LoopPhases]:
        logger = self._logger = RunLogger(self._terminal)
        if self.run_dir is None:
            self.run_dir = self._world.on_main(lambda: default_folder(type(self.model).__name__.lower()))
            logger.resume_hint = f"To resume it, pass run_dir={str(self.run_dir)!r} to the Trainer."
            logger.say(f"This run is saved in {self.run_dir}. {logger.resume_hint}")
        accumulator = self._evaluator.new_accumulator(plan.train)
        train_metrics = TrainMetrics(
            accumulator, self._world, logger, plan.train.name_samples, on_cpu=self.device.type == "cpu"
        )
        session = FitSession(self.run_dir, state, plan, train_metrics, logger, self._checkpoint_every)
        phases = LoopPhases(self, state, session, self._evaluator, self._weight_access(), logger)
        self._session = session
        try:
            with phases.started(self._conditions | {"data content": plan.train.describe_content()}, self._info):
                yield phases
        finally:
            self._session = None

    def _settle_seed(self) -> bool:
        """Gives whether the seed has changed."""
        before = self._seed
        if self._session is None:
            self._run_seed.settle(self.run_dir)
            self._evaluator.seed = self._seed
        return self._seed != before

    def _weight_access(self) -> KeptWeights:
        self._trainable()
        assert self._weights is not None
        return self._weights

    @property
    def _seed(self) -> int:
        return self._run_seed.value

    @property
    def _progress(self) -> Progress:
        return self._state.progress if self._state else Progress()

    @contextmanager
    def _passing_over(self, loader: Any, seed: int) -> Iterator[Feed]:
        scoring = self._state.updater.optimizers.evaluating() if self._state else nullcontext()
        with (
            Watchdog(self._world, self.model, self._logger.note),
            closing(feed_for(loader, seed, self._world, self.device, training=False)) as feed,
            self._world.sharing_failures(),
            self._kernels(),
            scoring,
        ):
            yield feed

    def _running(self, method: str) -> FitSession:
        if self._session is None:
            raise SettingError(f"trainer.{method} works only during a fit: in a callback, or in a loop over fit_steps.")
        return self._session
