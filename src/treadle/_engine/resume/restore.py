"""Handing a checkpoint's state back to the model, the optimizers, the callbacks and the data."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint
from treadle._checkpoint.weights import load_weights, shaped_like
from treadle._engine.changes.tracker import variables_of
from treadle._engine.plan import FitPlan
from treadle._engine.trainer_state import TrainerState
from treadle._scoring.train_metrics import TrainMetrics
from treadle.errors import SettingError
from treadle.schedules._torch import TorchSchedule


class CheckpointRestorer:
    """Going back to a checkpoint, in two parts around the callbacks' `on_start`.

    That hook may rebuild layers or parameter groups that the run had added, and may set flags that the run had
    changed since. So it is shown all that can be restored without it, and the checkpoint has the last word.
    """

    def __init__(self, state: TrainerState, checkpoint: Checkpoint, saved: Mapping[str, Any]) -> None:
        self._state, self._checkpoint, self._saved = state, checkpoint, saved
        self._objective, self._optimizers = state.strategy.objective, state.updater.optimizers
        world = state.strategy.world
        self._callbacks = saved["callbacks"][world.rank if len(saved["callbacks"]) == world.size else 0]
        self._variables = variables_of(saved["variables"] or [{}], world)
        before, now = saved["identity"]["changeable"], state.identity["changeable"]
        rates = [key for key in now if key.startswith(("optimizer", "schedule"))]
        self._new_rates = [key for key in rates if before.get(key, now[key]) != now[key]]
        self._edits_are_newer = not state.was_behind
        self._edited_settings = state.changes.groups.edited_settings() if self._edits_are_newer else {}
        self.needs_on_start = False
        """Whether the model or the optimizer lacks parts that the checkpoint has."""

    def begin(self, plan: FitPlan, train_metrics: TrainMetrics, *, is_behind: bool) -> None:
        """An earlier stage of a script gets the weights, and leaves the rest to the stage that goes on."""
        state, saved = self._state, self._saved
        state.best_tracker.best, state.best_tracker.terms = saved["best"], saved["terms"]
        train_metrics.load_state_dict(saved["running"])
        state.callbacks.load_state_dict(self._callbacks, skip=TorchSchedule if self._new_rates else ())
        lacks_layers = bool(state.changes.structure.missing(saved["structure"]))
        self._load_weights(strict=not lacks_layers)
        if is_behind:
            return
        plan.train.load_state_dict(saved["streams"])
        for name, feed in plan.val.items():
            feed.load_state_dict(saved["validation data"].get(name, []))
        state.changes.unconfirmed = saved["unsaved"]
        self.needs_on_start = lacks_layers or state.changes.groups.lacks_some(saved["groups"])
        if not self.needs_on_start:
            self._load_training_state()
        knows_variables = saved["variables"] is not None
        state.changes.variables.resume(self._variables, edits_are_newer=self._edits_are_newer, undo=knows_variables)

    def finish(self) -> None:
        changes = self._state.changes
        if self.needs_on_start:
            changes.find_others(self._saved["outside"])
            unknown = [f"the optimizer held {name}" for name in changes.groups.unknown(self._saved["groups"])]
            if missing := changes.structure.missing(self._saved["structure"]) or unknown:
                raise cannot_rebuild(self._checkpoint.path.parents[1], missing)
            self._load_weights(strict=True)
            self._load_training_state()
        changes.variables.resume(self._variables, edits_are_newer=self._edits_are_newer, undo=False)

    def knows(self, callback: str) -> bool:
        """Whether the run had this callback. What a new one's `on_start` does is the user's wish, and stays."""
        return self.needs_on_start or self._state.callbacks.key_of(callback) in self._callbacks

    def _load_weights(self, *, strict: bool) -> None:
        objective, path = self._objective, self._checkpoint.path
        weights = tensorfile.read(path / "model.safetensors")
        if strict:
            entries = {*self._saved["structure"], *self._state.changes.structure.changes()}
            self._state.changes.structure.reshape_like(weights, sorted(entries), objective.device)
        with suppress(*() if strict else (SettingError,)):
            load_weights(objective.model, weights, path, strict=strict)
        live = objective.state_dict()
        fitting = {k: v for k, v in self._saved["objective"].items() if k in live and _have_one_shape(live[k], v)}
        objective.load_state_dict({name: shaped_like(live[name], value) for name, value in fitting.items()}, False)

    def _load_training_state(self) -> None:
        saved, updater, optimizers = self._saved, self._state.updater, self._optimizers
        self._state.changes.groups.restore(saved["groups"])
        held = set(optimizers.parameters)
        self._objective.forget_others(lambda name, parameter: parameter in held or name in saved["objective"])
        optimizers.load_state_dict(saved["optimizers"], live_settings=self._live_settings())
        for parameter in optimizers.parameters:
            if (values := saved["training weights"].get(optimizers.names[parameter])) is not None:
                parameter.detach().copy_(shaped_like(parameter, values))
        if updater.scaler.is_enabled():
            optimizers.prepare_for_skipped_steps()
            if saved["scaler"]:
                updater.scaler.load_state_dict(saved["scaler"])
        if updater.ema and saved["averaged"] is not None:
            updater.ema.load(saved["averaged"], tensorfile.read(self._checkpoint.path / "ema.safetensors"))

    def _live_settings(self) -> dict[int, set[str]]:
        """By the id of each parameter group, the settings that the user has changed, which win over the saved ones."""
        # A torch scheduler that is swapped catches up from the start, and so needs the settings as they began.
        starts_again = self._new_rates and any(isinstance(each, TorchSchedule) for each in self._state.schedules)
        live = {}
        for number, group in enumerate(self._state.changes.groups.scripted()):
            changed = {name for name in group if self._optimizers.setting_name(name, number) in self._new_rates}
            live[id(group)] = set(group) if starts_again else changed
        return live | {key: names | live.get(key, set()) for key, names in self._edited_settings.items()}


def cannot_rebuild(folder: object, differences: list[str], way_on: str = "") -> SettingError:
    return SettingError(
        f"{folder} was saved after the run had changed its own code, which no checkpoint holds: "
        f"{'; '.join(differences[:3])}. Make the same change in a callback's on_start, if trainer.step is past that "
        f"point. The saved weights and the optimizer's state are then put into it.{way_on}"
    )


def _have_one_shape(live: Any, saved: Any) -> bool:
    """One whose shape the run has changed comes back with the variables."""
    return not isinstance(live, Tensor) or live.shape == getattr(saved, "shape", None)
