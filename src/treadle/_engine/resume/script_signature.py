"""Making a run's signature from the model, optimizer, loss and data as the user's script set them up."""

from collections.abc import Callable, Mapping
from typing import Any

from treadle._engine.callback_list import CallbackList
from treadle._engine.plan import FitPlan
from treadle._engine.resume.function_signature import describe_function
from treadle._engine.resume.signature import (
    USER_SETTINGS_KEY,
    KeyGroups,
    ResumeSignature,
    describe_layers,
    describe_tensors,
)
from treadle._engine.run_seed import RunSeed
from treadle._engine.schedule_list import ScheduleList
from treadle._step.objective import Objective
from treadle._step.updater import Updater

_SCHEDULE_KEY = "schedule"


class ScriptSignature:
    """Describes each `fit` of a Trainer.

    An earlier `fit` may have moved the learning rate, or changed a layer. Only the script's own edits count.
    """

    def __init__(
        self,
        objective: Objective,
        update: Callable[..., Any] | None,
        updater: Updater,
        schedules: ScheduleList,
        callbacks: CallbackList,
        seed: RunSeed,
        user_settings: Mapping[str, object],
    ) -> None:
        self._objective = objective
        self._update = update
        self._updater = updater
        self._schedules = schedules
        self._callbacks = callbacks
        self._seed = seed
        self._user_settings = user_settings
        self._scripted_settings = _ScriptedValues()
        self._scripted_tensors = _ScriptedValues()
        # Every key that has been seen, since the signature keeps a setting that a `fit` has removed.
        self._optimizer_keys: set[str] = set()
        self._function_setting_keys: set[str] = set()
        self._optimizers_at_first_fit: dict[str, Any] | None = None
        self._layers_at_first_fit: dict[str, str] = {}

    def describe(self, plan: FitPlan, monitored: list[str]) -> ResumeSignature:
        """Return the signature of the `fit` that is starting."""
        model = self._objective.model
        updater = self._updater
        if self._optimizers_at_first_fit is None:
            self._layers_at_first_fit = describe_layers(model)
            self._optimizers_at_first_fit = updater.optimizers.describe_structure()
        fixed = {
            "seed": self._seed.value,
            **plan.train.describe(),
            "steps_per_epoch": plan.steps_per_epoch,
            **self._optimizers_at_first_fit,
            "validation sets": list(plan.val),
            "monitor": monitored,
        }
        for set_name, feed in plan.val.items():
            fixed |= {f"{set_name} {key}": value for key, value in feed.describe().items()}
        interval = plan.validate_every
        changeable = {
            **self._scripted_settings.start_fit(self._live_settings()),
            _SCHEDULE_KEY: self._schedules.settings(),
            "callbacks": self._callbacks.callback_settings(),
            "frozen parameters": sum(not param.requires_grad for param in model.parameters()),
            "clip": updater.clip,
            "ema": updater.ema.decay if updater.ema else None,
            "validate_every": f"{interval.count} {interval.unit.removesuffix('s')}(s)",
            "validation_steps": plan.validation_steps,
            USER_SETTINGS_KEY: self._user_settings,
        }
        tensors = self._scripted_tensors.start_fit(describe_tensors(model))
        key_groups = KeyGroups(
            optimizer_and_schedule=frozenset({*self._optimizer_keys, _SCHEDULE_KEY}),
            function_settings=frozenset(self._function_setting_keys),
        )
        return ResumeSignature(fixed, changeable, tensors, self._layers_at_first_fit, key_groups)

    def end_fit(self) -> None:
        """Note how a `fit` leaves things, so that the next one can tell what the script has edited since."""
        self._scripted_settings.end_fit(self._live_settings())
        self._scripted_tensors.end_fit(describe_tensors(self._objective.model))

    def _live_settings(self) -> dict[str, Any]:
        """Return the settings that training itself may change: those of the optimizers, the loss and the update."""
        model = self._objective.model
        optimizer_settings = self._updater.optimizers.describe_settings()
        loss = describe_function("loss", self._objective.function, model)
        update = describe_function("update", self._update, model)
        validation = describe_function("val_objective", self._objective.val_function, model)
        self._optimizer_keys.update(optimizer_settings)
        self._function_setting_keys.update(loss.setting_keys, update.setting_keys, validation.setting_keys)
        return {**optimizer_settings, **loss.entries, **update.entries, "val_objective": None, **validation.entries}


class _ScriptedValues:
    """Values by name as the first `fit` found them, with what has been edited between one `fit` and the next."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._reprs_at_end_of_fit: dict[str, str] = {}

    def start_fit(self, live: Mapping[str, Any]) -> dict[str, Any]:
        """Take up what the script has removed, added or edited since the last `fit`, and return all the values."""
        for name in self._reprs_at_end_of_fit.keys() - live.keys():
            self._values.pop(name, None)
        for name, value in live.items():
            if repr(value) != self._reprs_at_end_of_fit.get(name):
                self._values[name] = value
        return dict(self._values)

    def end_fit(self, live: Mapping[str, Any]) -> None:
        if self._values:
            self._reprs_at_end_of_fit = {name: repr(value) for name, value in live.items()}
