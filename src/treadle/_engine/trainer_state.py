"""`TrainerState`: the parts of a Trainer that change as it trains, and gathering their state for a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor

from treadle import _nest
from treadle._checkpoint.frozen import PartlyFrozen
from treadle._checkpoint.shards import is_sharded
from treadle._checkpoint.weights import plain_state_dict
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.run_changes import RunChangeTracker
from treadle._engine.checkpoint_state import CheckpointState
from treadle._engine.frozen_names import frozen_names
from treadle._engine.kept_weights import KeptWeights
from treadle._engine.plan import FitPlan
from treadle._engine.progress import Progress
from treadle._engine.resume.data_signature import DataSignature
from treadle._engine.resume.script_signature import ScriptSignature
from treadle._engine.resume.signature import ResumeSignature, StoredSignature, refuse_lazy_layers
from treadle._engine.run_seed import RunSeed
from treadle._engine.schedule_list import ScheduleList
from treadle._scoring.best_tracker import BestTracker
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.strategy import Strategy
from treadle._step.train_eval_modes import TrainingMode
from treadle._step.updater import Updater


@dataclass(kw_only=True)
class TrainerState:
    """It lasts from one `fit` of a Trainer to the next. `assembly.make_state` builds it."""

    strategy: Strategy
    """The model and its objective, on one process or spread over several."""
    updater: Updater
    """The optimizers, the loss scaler and the EMA."""
    schedules: ScheduleList
    callbacks: CallbackList
    best_tracker: BestTracker
    kept_weights: KeptWeights
    seed: RunSeed
    script_signature: ScriptSignature
    data_signature: DataSignature
    changes: RunChangeTracker
    """What the run has changed in the user's objects beside the weights."""
    training_mode: TrainingMode
    progress: Progress = field(default_factory=Progress)
    stored_signature: StoredSignature = field(init=False)
    """What the checkpoints of the current `fit` hold, for a later resume to be compared with. `reset` sets it."""
    last_fit_was_earlier_stage: bool = False
    """Whether the last `fit` was an earlier stage of a script whose run has gone further."""
    last_trained_step: int = 0
    """The last step that this process has trained itself."""

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Hold training mode for a whole `fit`. What differs between its end and the next one is the script's edit."""
        optimizers = self.updater.optimizers
        refuse_lazy_layers(self.strategy.objective.model)
        optimizers.train()
        try:
            with self.training_mode.during_fit():
                self.changes.start_fit()
                yield
        finally:
            self.changes.end_fit()
            self.script_signature.end_fit()
            optimizers.train(False)

    def reset(self, plan: FitPlan) -> ResumeSignature:
        """Become the state of a new run, and return its signature. A resume then restores a checkpoint over it."""
        self.progress = Progress()
        self.best_tracker.start(list(plan.val))
        if self.updater.ema:
            self.updater.ema.restart()
        self.data_signature.sample(plan, self.seed.value)
        signature = self._with_settings_of_rank_zero(self.script_signature.describe(plan, self.best_tracker.monitored))
        self.stored_signature = signature.as_stored()
        return signature

    def checkpoint_files(self, plan: FitPlan, train_metrics: TrainMetrics) -> dict[str, PartlyFrozen]:
        """Return the content of each file of a checkpoint: `model`, `ema` and `state`. Every rank must call this."""
        world = self.strategy.world
        optimizers = self.updater.optimizers
        ema = self.updater.ema
        run_changes = cast(CheckpointState, self.changes.state_dict(world))
        weights, extras = self._evaluation_weights()
        state: CheckpointState = {
            "identity": self.stored_signature,
            "script seed": self.seed.from_script,
            "content": self.data_signature.state_dict(),
            "progress": self.progress.state_dict(),
            "best": self.best_tracker.best,
            "terms": self.best_tracker.terms,
            "objective": self._weights_outside_model(),
            "variables": run_changes["variables"],
            "structure": run_changes["structure"],
            "unsaved": run_changes["unsaved"],
            "groups": run_changes["groups"],
            "outside": run_changes["outside"],
            "optimizers": optimizers.state_dict(),
            "training weights": self._training_weights(),
            "scaler": self.updater.scaler.state_dict(),
            "averaged": ema.state_dict() if ema else None,
            "streams": plan.train.state_dict(),
            "validation data": {name: feed.state_dict() for name, feed in plan.val.items()},
            "running": train_metrics.state_dict(),
            "callbacks": self._callback_states(),
            "extras of last": extras,
            "extras of ema": self.changes.weight_extras(ema.tensors_by_live_id()) if ema else {},
        }
        objective = self.strategy.objective
        files = {"model": PartlyFrozen(weights, frozen_names(objective.model, self.updater))}
        if ema:
            files["ema"] = PartlyFrozen(ema.weights(), frozen_names(objective.model, self.updater, of_ema=True))
        # A loss module may hold a teacher, or the network of a perceptual loss.
        frozen_outside = frozen_names(objective, self.updater) if state["objective"] else set()
        files["state"] = PartlyFrozen(state, {f"objective/{name}" for name in frozen_outside})
        return files

    def _callback_states(self) -> list[dict[str, Any]]:
        """Return every rank's. A sharded tensor is the same tensor on all of them, so it is not sent."""
        world = self.strategy.world
        state = self.callbacks.state_dict()
        sharded = list(filter(is_sharded, _nest.leaves(state))) if self.strategy.is_sharded else []
        if not sharded:
            return world.gather(state)
        by_rank = world.gather(_nest.map_tensors(lambda tensor: ... if is_sharded(tensor) else tensor, state))
        remaining = iter(sharded * world.size)
        return _nest.map_leaves(lambda leaf: next(remaining) if leaf is ... else leaf, by_rank)

    def _with_settings_of_rank_zero(self, signature: ResumeSignature) -> ResumeSignature:
        """An objective may read a value that differs by rank. Rank 0's is the one that is saved and compared."""
        world = self.strategy.world
        changeable, key_groups = world.on_main(lambda: (signature.as_stored()["changeable"], signature.key_groups))
        return replace(signature, changeable=changeable, key_groups=key_groups)

    def _evaluation_weights(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the model's weights as they are validated, and what must be loaded with them."""
        optimizers = self.updater.optimizers
        with optimizers.evaluating(exactly=True):
            weights = plain_state_dict(self.strategy.objective.model)
            extras = self.changes.weight_extras({})
            if optimizers.is_schedule_free:  # the training weights are about to come back into the same tensors
                weights, extras = _nest.map_tensors(lambda tensor: tensor.detach().clone(), [weights, extras])
        return weights, extras

    def _training_weights(self) -> dict[str, Tensor]:
        """Return the parameters that a schedule-free optimizer trains on. Other optimizers have no second set."""
        optimizers = self.updater.optimizers
        if not optimizers.is_schedule_free:
            return {}
        return {optimizers.names[param]: param for param in optimizers.parameters}

    def _weights_outside_model(self) -> dict[str, Any]:
        """Return the objective's `state_dict` without its submodule `model`, which has a file of its own."""
        weights = {}
        for name, value in plain_state_dict(self.strategy.objective).items():
            submodule, _, _ = name.partition(".")
            if submodule != "model":
                weights[name] = value
        return weights
