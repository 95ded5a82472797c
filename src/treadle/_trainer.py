"""The `Trainer`: the public interface, and the place where the engine and the live report are put together.

The training loop itself is in `_engine/loop.py`. A feed is Treadle's reader of one loader, which can start at any
batch: see `_data/`. A session is one call of `fit`, and a run is all the sessions on one `run_dir`.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import torch
from torch import nn

from treadle._checkpoint.weights import unwrap_model
from treadle._configs import omega
from treadle._configs.settings import as_plain_dict
from treadle._data.batch import ReplayedBatch
from treadle._data.feeds import Feed, replay_batch
from treadle._distributed.devices import find_device, join_world
from treadle._distributed.world import current_forward_shard
from treadle._engine import assembly, determinism, usage_checks
from treadle._engine.assembly import OptimizerArgument
from treadle._engine.conditions import Conditions
from treadle._engine.diagnostics.layer_summary import ModelSummary, summarize
from treadle._engine.diagnostics.lr_finder import LRFinderResult, find_learning_rate
from treadle._engine.diagnostics.overfit import describe_overfitting, overfit_one_batch
from treadle._engine.fit_runner import FitRunner, Loader, ValidationLoaders
from treadle._engine.initial_weights import InitArgument
from treadle._engine.kept_weights import load_without_optimizer
from treadle._engine.micro_batch import MicroBatchSize
from treadle._engine.plan import FitOptions
from treadle._engine.progress import Progress, Row
from treadle._engine.run_seed import RunSeed
from treadle._engine.saving import SavePolicy
from treadle._engine.schedule_list import ScheduleArgument, ScheduleList
from treadle._engine.session import FitSession, StopRequest
from treadle._engine.stored_state import stored_progress
from treadle._engine.trainer_state import TrainerState
from treadle._logging.name_lists import first_names
from treadle._logging.pictures import Picture
from treadle._logging.run_logger import RunLogger
from treadle._logging.terminal import Terminal
from treadle._remote.location import run_folder
from treadle._report.live import LiveReport
from treadle._scoring.best_tracker import Monitor
from treadle._scoring.evaluation import Evaluator
from treadle.errors import SettingError, require_whole_number

_MAX_NAMES_SHOWN = 6


class Trainer:
    """Trains a model in place. Run the same script on the same `run_dir` again, and it resumes.

    Args:
        model: Any `nn.Module`. It is moved to the device. One that was built on the meta device gets its weights here.
        optimizer: A torch optimizer, a list or dict of them, or a function from the model to those. `evaluate` and
            `predict` need none.
        loss: `loss(output, target)`, for `(input, target)` batches.
        objective: In place of `loss`. `objective(model, batch)` returns a loss, a dict of named terms or a `Result`.
        val_objective: `val_objective(model, batch)` takes the objective's place in validation and in `evaluate`. It
            returns a loss, a dict of scores, or a `Result`, which here needs no loss.
        update: `update(model, batch, optimizer)` replaces the forward pass, the backward pass and the optimizer's
            step. It returns what an objective would, for the logs.
        metrics: Metrics by name: those of `treadle.metrics`, torchmetrics objects, or functions of all the outputs
            and targets. They are computed for training and for validation.
        train_metrics: `False` computes the metrics for validation only.
        callbacks: Objects with the hooks of `treadle.callbacks.Callback`. They are called in this order.
        schedule: The learning-rate schedule: one of `treadle.schedules`, a list of them, or a function from the step
            to a factor on the learning rate. Several optimizers may have a dict of those, by their names or indices.
        monitor: The value of the history that the best weights are kept for, or a list of them. By default it is the
            first validation loss. A dict such as `{"val/psnr": "max"}` also says which way is better. With
            `False` no best weights are kept.
        seed: Decides the order of the samples, augmentation and dropout. By default it is a stored run's own seed,
            or else that of `treadle.seed`, or else 0.
        run_dir: The folder for checkpoints and logs, or a URL such as `s3://bucket/run`. By default it is a new folder
            under `runs/`.
        checkpoint_every: How often to save: in steps (`200`), epochs (`"2epochs"`) or time (`"5min"`). With `None`
            the run has no checkpoints, and cannot resume.
        pin_every: Keep a checkpoint for good every so many steps or epochs, to branch from later.
        micro_batch: Gradient accumulation: the most samples in one forward pass, on each process. The update is still
            that of the loader's whole batch.
        halve_on_oom: When the device runs out of memory, halve the micro-batch size and go on. For one process only.
        skip_nonfinite: Skip and record up to this many steps whose loss or gradient is NaN or infinite.
        clip: Gradient clipping: the largest norm of the gradient.
        ema: The decay of an exponential moving average (EMA) of the weights. It is validated too, as `val_ema`.
        precision: `"fp32"`, `"tf32"`, or mixed precision: `"bf16"`, or `"fp16"` with loss scaling.
        device: A name such as `"cuda:1"`. By default it is CUDA, or else MPS, or else the CPU.
        parallel: With several processes, replicate the model (`"ddp"`), shard it (`"fsdp"`), or shard it within each
            node and replicate it across the nodes (`"hsdp"`).
        init: Required for a model on the meta device: a function that initialises it after its layers'
            `reset_parameters`, `"reset_parameters"` if those are all that it needs, the path of weights, or a list of
            those. Weights alone must cover every meta tensor.
        invariant: Give the same bits on any number of processes. It needs `micro_batch`.
        sync_batchnorm: With several processes, compute BatchNorm's statistics over all of them. It needs CUDA.
        compile: Compile the model with its objective. `"graphs"` also replays its kernels as CUDA graphs.
        deterministic: `False` uses a GPU's fastest kernels, and gives up exact resumes.
        settings: Your own settings that shape the result: a dict, a `Namespace`, a dataclass, a pydantic model or
            an OmegaConf config. They are recorded, and compared at a resume.
        info: Anything else to record in `run.json`, in the same forms.
        quiet: Print nothing. The run's logs are still written.
    """

    @usage_checks.with_advice_on_unknown_arguments
    def __init__(
        self,
        model: nn.Module,
        optimizer: OptimizerArgument | None = None,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        objective: Callable[[Any, Any], Any] | None = None,
        val_objective: Callable[[Any, Any], Any] | None = None,
        update: Callable[[Any, Any, Any], Any] | None = None,
        metrics: Mapping[str, object] | None = None,
        train_metrics: bool = True,
        callbacks: Iterable[object] = (),
        schedule: ScheduleArgument | None = None,
        monitor: Monitor = None,
        seed: int | None = None,
        run_dir: str | Path | None = None,
        checkpoint_every: int | str | None = "1min",
        pin_every: int | str | None = None,
        micro_batch: int | None = None,
        halve_on_oom: bool = False,
        skip_nonfinite: int = 0,
        clip: float | None = None,
        ema: float | None = None,
        precision: Literal["fp32", "tf32", "bf16", "fp16"] = "fp32",
        device: str | torch.device | None = None,
        parallel: Literal["ddp", "fsdp", "hsdp"] = "ddp",
        init: InitArgument = None,
        invariant: bool = False,
        sync_batchnorm: bool = False,
        compile: bool | Literal["graphs"] = False,
        deterministic: bool = True,
        settings: object = None,
        info: object = None,
        quiet: bool = False,
    ) -> None:
        optimizer, metrics, monitor = map(omega.instantiated, (optimizer, metrics, monitor))
        callbacks = usage_checks.as_callbacks(callbacks)
        schedule = usage_checks.as_schedule_argument(schedule)
        usage_checks.check_argument_types(
            optimizer, metrics, callbacks, loss=loss, objective=objective, val_objective=val_objective, update=update
        )
        usage_checks.check_parallel_and_compile(parallel, compile)
        if update is not None:
            usage_checks.check_custom_update(micro_batch, halve_on_oom, compile, precision, parallel)

        # Where and how to run.
        self._model = unwrap_model(model)
        self.device = find_device(device)
        micro_batch_size = MicroBatchSize(micro_batch, is_invariant=invariant)
        save_policy = SavePolicy(checkpoint_every, pin_every)
        self._world = join_world(self.device)
        run_seed = RunSeed(seed, self._world)
        self._conditions = Conditions(
            device=self.device,
            processes=self._world.size,
            precision=precision,
            deterministic=deterministic,
            parallel=parallel,
            invariant=invariant,
            sync_batchnorm=sync_batchnorm,
            compile=compile,
        )
        if invariant:
            assembly.check_invariant(
                micro_batch,
                parallel=parallel,
                deterministic=deterministic,
                sync_batchnorm=sync_batchnorm,
                halve_on_oom=halve_on_oom,
                has_custom_update=bool(update),
            )

        # What evaluating and predicting need.
        self._strategy = assembly.make_strategy(
            model,
            self._conditions,
            self._world,
            loss=loss,
            objective=objective,
            val_objective=val_objective,
            has_custom_update=bool(update),
            init=init,
            seed=run_seed.value,
        )
        self._evaluator = Evaluator(
            self._strategy, metrics or {}, run_seed.value, micro_batch_size.requested, scores_training=train_metrics
        )
        self._best_tracker = assembly.make_best_tracker(monitor, self._evaluator)
        self._runner = FitRunner(
            trainer=self,
            strategy=self._strategy,
            conditions=self._conditions,
            evaluator=self._evaluator,
            seed=run_seed,
            micro_batch=micro_batch_size,
            save_policy=save_policy,
            run_dir=run_folder(run_dir),
            info=as_plain_dict("info", info),
            logger=RunLogger(Terminal() if self._world.is_main and not quiet else None),
            make_report=LiveReport,
        )

        # What training needs besides.
        if optimizer is None:
            self._strategy.adopt([])
        else:
            updater = assembly.make_updater(
                self._strategy,
                optimizer,
                update=update,
                clip=clip,
                ema=ema,
                halve_on_oom=halve_on_oom,
                skip_nonfinite=skip_nonfinite,
            )
            schedules = ScheduleList(schedule, updater.optimizers, next(iter(self._best_tracker.monitored), "val/loss"))
            make_state = partial(
                assembly.make_state,
                self._strategy,
                updater,
                update=update,
                schedules=schedules,
                settings=as_plain_dict("settings", settings),
            )
            self._runner.prepare_training(make_state, self._best_tracker, callbacks)

    @usage_checks.with_advice_on_fit_data
    def fit(self, train: Loader, val: ValidationLoaders = None, **options: Unpack[FitOptions]) -> list[Row]:
        """Train the model, from the run's newest checkpoint if it has one, and return the history.

        Args:
            train: The training data: a `DataLoader`, or any iterable of batches.
            val: The validation data: one loader, or a dict of them by name.
            **options: The keyword arguments below. Give either `epochs` or `steps`.

        Keyword Args:
            epochs: The length of the whole run, not of this call, in epochs.
            steps: The length of the whole run in steps.
            validate_every: Steps (`500`) or epochs (`"2epochs"`). By default every epoch, and always at the end.
            validate_first: Validate before the first step too, so that the starting weights compete for best.
            extend: What the schedule does when the run's length has changed. `"stretch"` fits it to the new length,
                and `"keep"` leaves it as it was.
            accept_changes: Resume although the learning rate, the schedule or other such settings differ from the
                checkpoint's, and record the change.
            from_checkpoint: Branch from this run or checkpoint: start a new run with its weights, optimizer, EMA and
                step. The data, the schedule and the callbacks may be others. The length counts from the parent's start.
            max_time: Save and return when this call has run so long, such as `"2h"`. The same script then goes on.
            steps_per_epoch: End each epoch after this many steps. The next one goes on in the data where it left off.
            validation_steps: Validate on only the first so many batches of each set.
            check_validation: `False` does not try a batch of each validation set before the first step.
        """
        for _ in self._runner.start_fit(train, val, options):
            pass
        return self.history

    def fit_steps(
        self, train: Loader, val: ValidationLoaders = None, **options: Unpack[FitOptions]
    ) -> Generator[Row, None, None]:
        """Train as `fit` does, and yield each step's values. Leaving the loop saves the run.

        Args:
            train: The training data.
            val: The validation data: one loader, or a dict of them by name.
            **options: The keyword arguments of `fit`, such as `epochs` or `steps`.
        """
        with closing(self._runner.start_fit(train, val, options)) as loop:
            for session in loop:
                session.train_metrics.flush_steps()
                if self._world.size > 1:
                    session.current_step.share_loss()
                yield {"step": self.step, "loss": math.nan, **session.train_metrics.latest}

    def fit_epochs(
        self, train: Loader, val: ValidationLoaders = None, **options: Unpack[FitOptions]
    ) -> Generator[Row, None, None]:
        """Train as `fit` does, and yield each new row of the history. Leaving the loop saves the run.

        Args:
            train: The training data.
            val: The validation data: one loader, or a dict of them by name.
            **options: The keyword arguments of `fit`, such as `epochs` or `steps`.
        """
        with closing(self._runner.start_fit(train, val, options)) as loop:
            for _ in loop:
                if self._progress.has_row:
                    yield dict(self._progress.history[-1])

    def evaluate(
        self, loader: Loader, *, intervals: bool | Collection[str] = False, metrics: Mapping[str, object] | None = None
    ) -> dict[str, Any]:
        """Return the loss, the metrics and the number of `samples`, for the model as it is.

        Args:
            loader: The data to score.
            intervals: Add a 95% confidence interval, as `NAME_low` and `NAME_high`: to every metric if it is `True`,
                or to the metrics that it names.
            metrics: Other metrics than the Trainer's, for this pass.
        """
        self._runner.resolve_seed()
        if isinstance(intervals, str):
            intervals = [intervals]
        with self._evaluation_feed(loader, self._runner.seed.value) as feed:
            evaluator = self._evaluator if metrics is None else self._evaluator.with_metrics(metrics)
            return evaluator.evaluate(feed, intervals=intervals)

    def predict(self, loader: Loader, forward: Callable[[Any, Any], Any] | None = None) -> Any:
        """Return the model's outputs for all the samples, on the CPU and in the data set's order.

        Args:
            loader: The data. The model is called on each batch, or on its first item if it is a tuple or a list.
                Of a dict that it does not take whole, it gets the entries without the labels.
            forward: `forward(model, batch)` replaces that call.
        """
        self._runner.resolve_seed()
        caller = self._session.state.callbacks.running_hook if self._session else None
        seed = self._evaluator.prediction_seeds.next_seed(self._evaluator.seed, self.step, caller)
        with self._evaluation_feed(loader, seed) as feed:
            return self._evaluator.predict(feed, forward, seed)

    def load(self, source: str | Path, *, strict: bool = True) -> None:
        """Load weights into the model. Under FSDP, call it on every process.

        Args:
            source: `"best"`, `"best:NAME"`, `"last"`, `"ema"`, a label of `keep_weights`, or the path of a
                `.safetensors` file, a checkpoint or a run. During a fit, `"last"` and `"ema"` mean the live weights.
            strict: `False` loads the tensors that fit the model, and names those that it leaves as they are.
        """
        session = self._session
        kept_so_far = self._world.on_main(session.checkpoint_writer.wait_for_weights) if session else None
        with ExitStack() as downloads:
            read = partial(self._runner.read_weights, source, kept_so_far, downloads)
            if self._state is None:
                missing = load_without_optimizer(self._strategy.objective, read(), source, strict=strict)
            elif session:
                is_over = session.plan.is_over(self._progress)
                missing = self._state.kept_weights.load_during_fit(source, read, strict=strict, is_over=is_over)
            else:
                missing = self._state.kept_weights.load(read(), source, strict=strict, only_tensors=False)
        if missing:
            self.print(f"{source} has no weights that fit {first_names(missing, _MAX_NAMES_SHOWN)}.")

    def averaged(self) -> AbstractContextManager[None]:
        """Return a context within which the model holds the EMA of its weights. The trained ones return afterwards."""
        return self._runner.require_state().kept_weights.using_ema()

    def replay(self, train: Loader, step: int) -> ReplayedBatch:
        """Return the `batch` of any step as it was augmented, with its samples' `indices` and `names`.

        Args:
            train: The run's training data.
            step: The step, counted from 1.
        """
        self._runner.seed.resolve(self.run_dir, this_rank_only=True)
        progress = self._progress if self._progress.step else stored_progress(self.run_dir)
        loader_step = progress.loader_step(require_whole_number("step", step, 1))
        return replay_batch(train, self._runner.seed.value, loader_step, self._runner.train_feed)

    def dry_run(self, train: Loader, val: ValidationLoaders = None, **options: Unpack[FitOptions]) -> Row:
        """Try a few steps, every validation set, the metrics, the callbacks and a save. Everything is left as it was.

        Args:
            train: The training data.
            val: The validation data: one loader, or a dict of them by name.
            **options: The keyword arguments of `fit`. None is needed.

        Returns:
            The row of the history that those steps gave.
        """
        self._refuse_during_fit("dry_run")
        return self._runner.dry_run(train, val, options)

    def overfit(self, train: Loader, *, steps: int = 100) -> list[Row]:
        """Train on the first batch alone, to see whether the model can learn it. Everything is left as it was.

        Args:
            train: The training data. Its first batch is augmented once.
            steps: How often to train on it, at the optimizer's learning rate and without the schedule.

        Returns:
            Each step's `loss` and metrics.
        """
        self._refuse_during_fit("overfit")
        state = self._runner.require_state()
        require_whole_number("steps", steps, 1)
        rows = overfit_one_batch(self, state, self._evaluator, self._runner.trial_feed(train), steps)
        self.print(describe_overfitting(rows))
        return rows

    def find_rate(self, train: Loader, *, low: float = 1e-6, high: float = 10.0, steps: int = 100) -> LRFinderResult:
        """Try rising learning rates, and suggest one for the optimizer's first group. Everything is left as it was.

        Args:
            train: The training data.
            low: The learning rate of the first step.
            high: The learning rate of the last step. The test ends earlier once the loss has doubled.
            steps: The number of steps from `low` to `high`, 10 or more.

        Returns:
            The suggestion as `rate`, the `rates` that were tried, and their smoothed `losses`.
        """
        return find_learning_rate(
            self, self._runner.require_state(), self._runner.trial_feed(train), low=low, high=high, steps=steps
        )

    def summary(
        self, data: Loader | None = None, *, depth: int | None = 2, forward: Callable[[Any, Any], Any] | None = None
    ) -> ModelSummary:
        """Print and return a table of the model's layers and their parameters. Everything is left as it was.

        Args:
            data: A loader. Its first batch is run, to add each layer's output shapes and FLOPs.
            depth: The levels of layers to show, or None for all.
            forward: `forward(model, batch)` runs that batch, in place of the objective or of `predict`'s call.
        """
        summary = summarize(self._strategy, data, forward, depth=depth, micro_batch_size=self._evaluator.micro_batch)
        self.print(str(summary))
        return summary

    @property
    def run_dir(self) -> Path | None:
        """The run's folder, or a URL's working folder. Without `run_dir=` it is None until `fit` has made one."""
        return self._runner.run_dir

    @run_dir.setter
    def run_dir(self, folder: str | Path | None) -> None:
        self._runner.run_dir = run_folder(folder)

    @property
    def model(self) -> nn.Module:
        """The model that is trained."""
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        if model is not self._model:
            raise SettingError("A Trainer keeps its model. Change that in place, or make another Trainer.")

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list or dict of them, as it was given."""
        return self._state.updater.optimizers.as_passed if self._state else None

    @optimizer.setter
    def optimizer(self, optimizer: object) -> None:
        if optimizer is not self.optimizer:
            raise SettingError("A Trainer keeps its optimizer. Change or add param_groups, or make another Trainer.")

    @property
    def step(self) -> int:
        """The number of updates attempted so far."""
        return self._progress.step

    @property
    def epoch(self) -> int:
        """The number of epochs completed so far."""
        return self._progress.epoch

    @property
    def share(self) -> float:
        """The fraction of the run that is done, from 0 to just under 1, as the schedules see it. Only during a fit."""
        return self._require_session("share").plan.clock(self._progress).share

    @property
    def batch(self) -> Any:
        """A copy of this process's share of the step's batch, on the device. Only during a fit, from `on_batch` on."""
        return self._require_session("batch").current_step.batch

    @property
    def loss(self) -> float:
        """The mean loss of the step's whole batch. Only during a fit, once the backward pass is done."""
        return self._require_session("loss").current_step.loss

    @property
    def outputs(self) -> Any:
        """The model's outputs for `batch`, detached. Only during a fit, once the backward pass is done."""
        return self._require_session("outputs").current_step.outputs

    @property
    def finished(self) -> bool:
        """Whether the run has reached its length or was stopped. It is `False` after a pause by `max_time`."""
        return self._state is not None and (self._progress.ended or self._state.last_fit_was_earlier_stage)

    @property
    def history(self) -> list[Row]:
        """A copy of the history: a row of scores for each epoch, and one for each validation within an epoch."""
        return [dict(row) for row in self._progress.history]

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that should print and write."""
        return self._world.is_main

    def higher_is_better(self, name: str) -> bool:
        """Return whether a higher value is the better one. Raise `SettingError` if that is not known.

        Args:
            name: A value of the history, such as `"val/accuracy"`.
        """
        tracker = self._state.best_tracker if self._state else self._best_tracker  # a dry run has its own
        return tracker.higher_is_better(name)

    def print(self, text: object, *more: object) -> None:
        """Show a line once, whatever the number of processes, and keep it in the run's log.

        Args:
            text: The line, or any value.
            *more: Further values. They are joined with spaces, as by `print`.
        """
        self._logger.log_message(" ".join(map(str, (text, *more))))

    def log(self, name: str, value: Any) -> None:
        """Record a value for this step, in `steps.jsonl` and wherever steps are shown. Only during a fit.

        Call it in a callback, in the objective, or in a loop over `fit_steps`. Several values of one name in a step,
        as from micro-batches or processes, are averaged. An objective's calls are ignored while it validates.

        Args:
            name: The name of its curve.
            value: A number, or a vector of them. A tensor on a GPU costs no wait.
        """
        if self._strategy.objective.is_trial:
            return
        session = self._require_session("log")
        if session.state.callbacks.running_hook in ("on_start", "on_exit"):
            raise SettingError(
                f"trainer.log records a step's value, and {session.state.callbacks.running_hook} has none."
            )
        forward_pass = current_forward_shard.get()
        session.train_metrics.step_log.log(name, value, weight=forward_pass.samples if forward_pass else 1)

    def add_picture(self, name: str, image: Any) -> None:
        """Keep a picture in the run and in TensorBoard, at this step. Only during a fit.

        Args:
            name: The name under which the pictures of different steps are collected.
            image: A tensor or an array of floats or uint8, with 1, 3 or 4 channels first or last. A batch or a list
                becomes a grid. It may also be a Pillow image or a matplotlib figure.
        """
        self._require_session("add_picture")
        if self._logger.logs:
            self._logger.log_picture(self.step, Picture.from_image(name, image))

    def stop(self, reason: str = "stopped by request") -> None:
        """Stop the run early, at the end of this step. It stays stopped until you ask for more. Only during a fit.

        Args:
            reason: What is printed, and recorded in `run.json`.
        """
        session = self._require_session("stop")
        session.stop_request = StopRequest(reason or "stopped by request", session.state.callbacks.running_callback)

    def save(self, *, pin: bool = False) -> None:
        """Save a checkpoint at the end of this step. Only during a fit.

        Args:
            pin: Never delete it, so that a branch can start from it later.
        """
        self._require_session("save").request_save(pin=pin)

    def keep_weights(self, label: str) -> None:
        """Keep the weights as they are now in the run's folder. Only during a fit.

        Args:
            label: The name to give to `load`. Weights that had this label before lose it.
        """
        session = self._require_session("keep_weights")
        session.state.kept_weights.keep(session.checkpoint_writer, [label], self.step)

    def drop_weights(self, label: str) -> None:
        """Forget weights that `keep_weights` has kept. Only during a fit.

        Args:
            label: Their label. An unknown one is ignored.
        """
        session = self._require_session("drop_weights")
        session.state.kept_weights.drop(session.checkpoint_writer, label)

    @contextmanager
    def _evaluation_feed(self, loader: Loader, seed: int) -> Iterator[Feed]:
        """Yield a feed for one pass over `loader`, with torch and the optimizers set up for evaluation."""
        conditions = self._conditions
        optimizers_in_eval_mode = self._state.updater.optimizers.evaluating() if self._state else nullcontext()
        with (
            self._runner.watchdog(),
            closing(self._runner.make_feed(loader, seed, training=False)) as feed,
            self._world.propagating_failures(),
            determinism.using_kernels(deterministic=conditions.deterministic, precision=conditions.precision),
            determinism.threads(conditions.threads),
            optimizers_in_eval_mode,
        ):
            yield feed

    @property
    def _progress(self) -> Progress:
        return self._state.progress if self._state else Progress()

    @property
    def _state(self) -> TrainerState | None:
        return self._runner.state

    @property
    def _session(self) -> FitSession | None:
        return self._runner.session

    @property
    def _logger(self) -> RunLogger:
        return self._runner.logger

    def _refuse_during_fit(self, method: str) -> None:
        if self._session is not None:
            raise SettingError(f"trainer.{method} cannot be called during a fit.")

    def _require_session(self, method: str) -> FitSession:
        if self._session is None:
            raise SettingError(f"trainer.{method} works only during a fit: in a callback, or in a loop over fit_steps.")
        return self._session
