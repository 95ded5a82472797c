"""Building the engine's parts from the Trainer's arguments."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import LBFGS, Optimizer

from treadle._checkpoint.weights import unwrap_model
from treadle._distributed.world import World
from treadle._engine import initial_weights
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.run_changes import RunChangeTracker
from treadle._engine.conditions import Conditions
from treadle._engine.initial_weights import InitArgument
from treadle._engine.kept_weights import KeptWeights
from treadle._engine.malloc_tuning import return_freed_memory
from treadle._engine.resume.data_signature import DataSignature
from treadle._engine.resume.script_signature import ScriptSignature
from treadle._engine.run_seed import RunSeed
from treadle._engine.schedule_list import ScheduleList
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.best_tracker import BestTracker, Monitor
from treadle._scoring.evaluation import Evaluator
from treadle._step.custom_update import CustomUpdater
from treadle._step.meta_init import MetaTensors
from treadle._step.objective import Objective
from treadle._step.optimizers import Optimizers
from treadle._step.skipping import SkippingUpdater
from treadle._step.strategy import DDPStrategy, Strategy
from treadle._step.train_eval_modes import TrainingMode
from treadle._step.updater import Updater
from treadle.callbacks import Freeze
from treadle.errors import SettingError, require_whole_number

_OneOrMoreOptimizers = Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
OptimizerArgument = _OneOrMoreOptimizers | Callable[[Any], _OneOrMoreOptimizers]
"""Optimizers, or a function from the model to them."""


def make_strategy(
    model: nn.Module,
    conditions: Conditions,
    world: World,
    *,
    loss: Callable[..., Any] | None,
    objective: Callable[..., Any] | None,
    val_objective: Callable[..., Any] | None,
    has_custom_update: bool,
    init: InitArgument,
    seed: int,
) -> Strategy:
    """Join the model with its loss, on the device, and return how it runs: by itself, with DDP or with FSDP.

    A model from the meta device gets its weights here, by `init` and `seed`.
    """
    plain_model = unwrap_model(model)
    if conditions.sync_batchnorm and world.size > 1:
        _convert_to_sync_batchnorm(plain_model, on_cuda=conditions.device.type == "cuda")
    model_with_loss = Objective(plain_model, model, loss, objective, conditions.precision, conditions.device)
    if val_objective is not None:
        model_with_loss.set_val_function(val_objective)
    if conditions.compile:
        model_with_loss.compile_for_training(graphs=conditions.compile == "graphs")
    meta_tensors = MetaTensors(model_with_loss, conditions.device)
    sources = initial_weights.as_sources(init, meta_tensors)

    strategy: Strategy
    if world.size > 1 and conditions.parallel != "ddp":
        from treadle._step.fsdp import FSDPStrategy  # slow to import

        if conditions.is_on_cpu:
            return_freed_memory()
        strategy = FSDPStrategy(model_with_loss, world, meta_tensors, hybrid=conditions.parallel == "hsdp")
    else:
        needs_no_wrapper = world.size == 1 or has_custom_update or conditions.invariant
        strategy = (Strategy if needs_no_wrapper else DDPStrategy)(model_with_loss, world)
        strategy.is_invariant = conditions.invariant
        if meta_tensors:
            meta_tensors.allocate(model_with_loss)
            model_with_loss.to(conditions.device)
            strategy.replaced = meta_tensors.replacements()
    if meta_tensors:
        initial_weights.initialise(meta_tensors, sources, seed, world)
    return strategy


def check_invariant(
    micro_batch: int | None,
    *,
    parallel: str,
    deterministic: bool,
    sync_batchnorm: bool,
    halve_on_oom: bool,
    has_custom_update: bool = False,
) -> None:
    """Refuse the arguments with which `invariant=True` could not keep its promise, on any number of processes."""
    if micro_batch is None:
        raise SettingError(
            "invariant=True needs micro_batch, the size of the pieces that the processes take of each batch. Give "
            "the batch size divided by the most processes that you will use."
        )
    conflicts = {
        "update=": has_custom_update,
        "halve_on_oom": halve_on_oom,
        "deterministic=False": not deterministic,
        "sync_batchnorm": sync_batchnorm,
        f"parallel={parallel!r}": parallel != "ddp",
    }
    for name, is_used in conflicts.items():
        if is_used:
            raise SettingError(f"invariant=True cannot be combined with {name}, whose results depend on the processes.")


def make_best_tracker(monitor: Monitor, evaluator: Evaluator) -> BestTracker:
    metrics = evaluator.new_accumulator().metrics
    return BestTracker(monitor, {name: metric.higher_is_better for name, metric in metrics.items()})


def make_updater(
    strategy: Strategy,
    optimizer: OptimizerArgument,
    *,
    update: Callable[..., Any] | None,
    clip: float | None,
    ema: float | None,
    halve_on_oom: bool,
    skip_nonfinite: int,
) -> Updater:
    """Return what updates the weights: Treadle's own update, or one that calls the user's `update`."""
    optimizers = Optimizers(optimizer, strategy)
    max_skips = require_whole_number("skip_nonfinite", skip_nonfinite, 0)
    updater: Updater
    if update is not None:
        if max_skips:
            raise SettingError("skip_nonfinite needs Treadle to step the optimizer, which update= takes over.")
        updater = CustomUpdater(update, strategy, optimizers, clip, ema)
    elif any(isinstance(torch_optimizer, LBFGS) for torch_optimizer in optimizers.all):
        raise SettingError("LBFGS needs a closure. Call its step yourself, in update=.")
    elif max_skips:
        updater = SkippingUpdater(strategy, optimizers, clip, ema)
        updater.max_skips = max_skips
    else:
        updater = Updater(strategy, optimizers, clip, ema)
    updater.retries_on_oom = halve_on_oom and strategy.world.size == 1  # other processes would be left in a collective
    return updater


def make_state(
    strategy: Strategy,
    updater: Updater,
    best_tracker: BestTracker,
    seed: RunSeed,
    *,
    update: Callable[..., Any] | None,
    schedules: ScheduleList,
    callbacks: Iterable[object],
    settings: Mapping[str, object],
) -> TrainerState:
    """Add the callbacks, and the parts that make a run resumable."""
    objective = strategy.objective
    callback_list = CallbackList(schedules.all, callbacks)
    changes = RunChangeTracker(objective, update, updater.optimizers, callback_list)
    changes.adopt_outside_layers()
    kept_weights = KeptWeights(objective, updater, changes)
    callback_list.after_each_hook = kept_weights.end_hook
    state = TrainerState(
        strategy=strategy,
        updater=updater,
        schedules=schedules,
        callbacks=callback_list,
        best_tracker=best_tracker,
        kept_weights=kept_weights,
        seed=seed,
        script_signature=ScriptSignature(objective, update, updater, schedules, callback_list, seed, dict(settings)),
        data_signature=DataSignature(strategy.world),
        changes=changes,
        training_mode=TrainingMode(objective.model),
    )
    updater.held_parameters = partial(_parameters_held_by_freeze, state)
    return state


def _parameters_held_by_freeze(state: TrainerState) -> list[Tensor]:
    held: list[Tensor] = []
    for callback in state.callbacks.named.values():
        if isinstance(callback, Freeze):
            held += callback._parameters_held(state.strategy.objective.model, state.progress.step, state.progress.epoch)
    return held


def _convert_to_sync_batchnorm(model: nn.Module, *, on_cuda: bool) -> None:
    """Replace torch's own BatchNorm layers by `SyncBatchNorm`, in place. Raise if others remain."""
    if not on_cuda:
        raise SettingError(
            "sync_batchnorm works on CUDA only. Without it, each process normalises its own share of a batch."
        )
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            # Torch would convert a subclass too, and lose what it adds, such as timm's activation.
            if type(layer) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                setattr(parent, name, nn.SyncBatchNorm.convert_sync_batchnorm(layer))
    classes = {type(layer) for layer in model.modules() if isinstance(layer, _BatchNorm)}
    unconverted = sorted(cls.__name__ for cls in classes if not issubclass(cls, nn.SyncBatchNorm))
    if unconverted:
        raise SettingError(
            f"sync_batchnorm cannot convert {', '.join(unconverted)} without losing what it adds to BatchNorm. Convert "
            "the model with its own library's function first, such as timm.layers.convert_sync_batchnorm."
        )
