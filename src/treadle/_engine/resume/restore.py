"""Restoring a checkpoint: handing its state back to the model, the optimizers, the EMA, the callbacks and the data."""

from pathlib import Path

from torch import Tensor

from treadle._checkpoint.sources import read_part
from treadle._checkpoint.store import Checkpoint
from treadle._checkpoint.weights import load_weights, sharded_like
from treadle._engine.changes.run_changes import changes_for_rank
from treadle._engine.changes.variable_records import Changes
from treadle._engine.checkpoint_state import CheckpointState
from treadle._engine.plan import FitPlan
from treadle._engine.resume.signature import ResumeSignature
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.train_metrics import TrainMetrics
from treadle.errors import SettingError
from treadle.schedules._torch import TorchSchedule


class CheckpointRestorer:
    """Restores a checkpoint in two parts, `begin` and `finish`, around the callbacks' `on_start`.

    That hook may rebuild layers or parameter groups that the run had added, and may set flags that the run had
    changed since. So it is shown all that can be restored without it, and the checkpoint has the last word.
    """

    def __init__(
        self, state: TrainerState, signature: ResumeSignature, checkpoint: Checkpoint, saved: CheckpointState
    ) -> None:
        self.needs_on_start = False
        """Whether the model or the optimizer lacks parts that the checkpoint has, and that `on_start` must rebuild."""
        self._state = state
        self._checkpoint = checkpoint
        self._saved = saved
        self._objective = state.strategy.objective
        self._optimizers = state.updater.optimizers

        world = state.strategy.world
        has_same_ranks = len(saved["callbacks"]) == world.size
        self._saved_callbacks = saved["callbacks"][world.rank if has_same_ranks else 0]
        self._saved_variables = _without_edited_layers(
            changes_for_rank(saved["variables"] or [{}], world), state, saved
        )
        # A branch's first checkpoint was saved after `on_start`, so what that hook does to the weights is in it.
        self._holds_on_start = saved["progress"].get("parent_step") == saved["progress"]["step"] > 0

        self._changed_optimizer_keys = _changed_optimizer_keys(state, signature, saved)
        # What a script edits after a stage that the run is already past, the checkpoint holds too, as of later.
        self._edits_are_newer = not state.last_fit_was_earlier_stage
        self._edited_settings = state.changes.groups.edited_settings() if self._edits_are_newer else {}

    def begin(self, plan: FitPlan, train_metrics: TrainMetrics, *, is_earlier_stage: bool) -> None:
        """Restore all that can be restored before `on_start`.

        An earlier stage of a script gets the weights, and leaves the rest to the stage that goes on.
        """
        state = self._state
        saved = self._saved
        state.best_tracker.best = saved["best"]
        state.best_tracker.terms = saved["terms"]
        train_metrics.load_state_dict(saved["running"])
        outdated = TorchSchedule if self._changed_optimizer_keys else ()
        state.callbacks.load_state_dict(self._saved_callbacks, skip=outdated)
        lacks_layers = bool(state.changes.structure.structure_differences(saved["structure"]))
        self._load_weights(strict=not lacks_layers)
        if is_earlier_stage:
            return

        plan.train.load_state_dict(saved["streams"])
        for name, feed in plan.val.items():
            feed.load_state_dict(saved["validation data"].get(name, []))
        state.changes.unconfirmed = saved["unsaved"]
        self.needs_on_start = lacks_layers or state.changes.groups.lacks_saved_params(saved["groups"])
        if not self.needs_on_start:
            self._load_updater()
        is_recorded = bool(saved["variables"])  # only a record shows that a variable had the script's value
        state.changes.variables.resume(self._saved_variables, edits_are_newer=self._edits_are_newer, undo=is_recorded)

    def finish(self) -> None:
        """Restore the rest after `on_start`. Raise if that has not rebuilt what the checkpoint needs."""
        changes = self._state.changes
        if self.needs_on_start:
            changes.restore_outside_params(self._saved["outside"])
            unknown_params = [
                f"the optimizer held {name}" for name in changes.groups.unknown_param_names(self._saved["groups"])
            ]
            missing = changes.structure.structure_differences(self._saved["structure"]) or unknown_params
            if missing:
                raise cannot_rebuild_error(self._checkpoint.path.parents[1], missing)
        if self.needs_on_start or self._holds_on_start:
            self._load_weights(strict=True)
            self._load_updater()
        changes.variables.resume(self._saved_variables, edits_are_newer=self._edits_are_newer, undo=False)

    def overrides_on_start_of(self, callback_name: str) -> bool:
        """Return whether this callback's `on_start` comes before `finish`, as it does if the run had the callback.

        What a new callback's `on_start` does is the user's wish, and must stay.
        """
        return self.needs_on_start or self._state.callbacks.stored_key(callback_name) in self._saved_callbacks

    def _load_weights(self, *, strict: bool) -> None:
        """Load the weights of the model and of its objective. Unless `strict`, load only those that fit."""
        objective = self._objective
        structure = self._state.changes.structure
        path = self._checkpoint.path
        weights = read_part(self._checkpoint, "model", deferred=self._state.strategy.is_sharded)
        if strict:
            reshaped = {*self._saved["structure"], *structure.changes()}
            structure.reshape_like(weights, sorted(reshaped), objective.device)
        try:
            load_weights(objective.model, weights, path, strict=strict)
        except SettingError:
            if strict:
                raise
        live = objective.state_dict()
        outside_model = {}
        for name, value in self._saved["objective"].items():
            if name in live and _fits(live[name], value):  # one that the run has reshaped comes with the variables
                outside_model[name] = sharded_like(live[name], value)
        objective.load_state_dict(outside_model, strict=False)

    def _load_updater(self) -> None:
        """Load the optimizers with their parameter groups, the loss scaler and the EMA."""
        saved = self._saved
        updater = self._state.updater
        optimizers = self._optimizers
        self._state.changes.groups.restore(saved["groups"])
        optimized = set(optimizers.parameters)
        self._objective.drop_external_parameters(lambda name, param: param in optimized or name in saved["objective"])
        optimizers.load_state_dict(saved["optimizers"], live_settings=self._live_settings())
        for param in optimizers.parameters:
            training_values = saved["training weights"].get(optimizers.names[param])
            if training_values is not None:
                param.detach().copy_(sharded_like(param, training_values))
        if updater.scaler.is_enabled():
            optimizers.prepare_for_skipped_steps()
            if saved["scaler"]:
                updater.scaler.load_state_dict(saved["scaler"])
        if updater.ema and saved["averaged"] is not None:
            ema_weights = read_part(self._checkpoint, "ema", deferred=self._state.strategy.is_sharded)
            updater.ema.load(saved["averaged"], ema_weights)

    def _live_settings(self) -> dict[int, set[str]]:
        """Return the settings that the user has changed, which win over the saved ones, by each group's id."""
        changed_keys = self._changed_optimizer_keys
        has_torch_scheduler = any(isinstance(schedule, TorchSchedule) for schedule in self._state.schedules.all)
        had_torch_scheduler = any(key.endswith(f"({TorchSchedule.__name__})") for key in self._saved_callbacks)
        live = {}
        for index, group in enumerate(self._state.changes.groups.initial_param_groups()):
            if changed_keys and (has_torch_scheduler or had_torch_scheduler):
                # A torch scheduler moves the settings themselves. Whatever takes its place needs them as they began.
                live[id(group)] = set(group)
            else:
                live[id(group)] = {name for name in group if self._optimizers.setting_name(name, index) in changed_keys}
        for group_id, names in self._edited_settings.items():
            live[group_id] = names | live.get(group_id, set())
        return live


def cannot_rebuild_error(folder: Path, differences: list[str], remedy: str = "") -> SettingError:
    """Return the error for a run that had changed its own code in a way that the resumed script has not repeated."""
    return SettingError(
        f"{folder} was saved after the run had changed its own code, which no checkpoint holds: "
        f"{'; '.join(differences[:3])}. Make the same change in a callback's on_start, if trainer.step is past that "
        f"point. The saved weights and the optimizer's state are then put into it.{remedy}"
    )


def _changed_optimizer_keys(state: TrainerState, signature: ResumeSignature, saved: CheckpointState) -> set[str]:
    """Return the keys of the optimizers' and the schedule's settings that differ from the checkpoint's."""
    before = saved["identity"]["changeable"]
    now = state.stored_signature["changeable"]
    keys = signature.key_groups.optimizer_and_schedule & now.keys()
    return {key for key in keys if before.get(key, now[key]) != now[key]}


def _without_edited_layers(variables: Changes, state: TrainerState, saved: CheckpointState) -> Changes:
    """Drop what the run had changed in a layer whose options the script has changed since, such as a dropout rate."""
    saved_layers = saved["identity"]["layers"]
    edited_paths = set()
    for key, description in state.stored_signature["layers"].items():
        if saved_layers.get(key, description) != description:
            edited_paths.add(f"model.{key.removeprefix('model layer ')}")
    return {(path, name): change for (path, name), change in variables.items() if path not in edited_paths}


def _fits(live: object, saved: object) -> bool:
    return not isinstance(live, Tensor) or live.shape == getattr(saved, "shape", None)
