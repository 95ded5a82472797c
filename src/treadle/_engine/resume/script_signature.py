"""The job as the user's script set it up, described so that a resume can be compared with its checkpoint."""

from collections.abc import Mapping
from typing import Any

from treadle._engine.callback_list import CallbackList
from treadle._engine.plan import FitPlan
from treadle._engine.resume.data_signature import DataSignature
from treadle._engine.resume.function_signature import describe_function
from treadle._engine.resume.signature import ResumeSignature, describe_layers, describe_tensors
from treadle._engine.run_seed import RunSeed
from treadle._step.objective import Objective
from treadle._step.updater import Updater


class ScriptSignature:
    """An earlier `fit` may have moved the optimizer's rate, or changed a layer. Only the script's own edits count."""

    def __init__(
        self,
        objective: Objective,
        update: Any,
        updater: Updater,
        hooks: CallbackList,
        seed: RunSeed,
        content: DataSignature,
        settings: Mapping[str, Any],
    ) -> None:
        self.seed = seed
        self.content = content
        self._objective, self._update = objective, update
        self._updater, self._hooks = updater, hooks
        self._settings = settings
        self._changeable, self._tensors = _AsScripted(), _AsScripted()
        self._at_first_fit: tuple[dict[str, Any], dict[str, str]] | None = None

    def describe(self, plan: FitPlan, monitored: list[str]) -> ResumeSignature:
        model, updater = self._objective.model, self._updater
        self._at_first_fit = self._at_first_fit or (updater.optimizers.describe_kind(), describe_layers(model))
        optimizers, layers = self._at_first_fit
        fixed = {"seed": self.seed.value, **plan.train.describe(), **optimizers}
        fixed |= {"validation sets": list(plan.val), "monitor": monitored}
        fixed |= {f"{name} {key}": value for name, feed in plan.val.items() for key, value in feed.describe().items()}
        changeable = {
            **self._changeable.updated(self._what_a_run_may_change()),
            **self._hooks.describe(),
            "frozen parameters": sum(not parameter.requires_grad for parameter in model.parameters()),
            "clip": updater.clip,
            "ema": updater.ema and updater.ema.decay,
            "validate_every": f"{plan.validate_every.count} {plan.validate_every.unit[:-1]}(s)",
            "": self._settings,
        }
        return ResumeSignature(fixed, changeable, self._tensors.updated(describe_tensors(model)), layers)

    def leave(self) -> None:
        self._changeable.leave(self._what_a_run_may_change())
        self._tensors.leave(describe_tensors(self._objective.model))

    def _what_a_run_may_change(self) -> dict[str, Any]:
        model = self._objective.model
        return {
            **self._updater.optimizers.describe_settings(),
            **describe_function("loss", self._objective.function, model),
            **describe_function("update", self._update, model),
        }


class _AsScripted:
    """Values by name as the first `fit` found them, with what has been edited between one `fit` and the next."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}
        self._left: dict[str, str] = {}

    def updated(self, live: Mapping[str, Any]) -> dict[str, Any]:
        removed = self._left.keys() - live.keys()
        self._values = {name: value for name, value in self._values.items() if name not in removed}
        self._values |= {name: value for name, value in live.items() if self._left.get(name) != repr(value)}
        return dict(self._values)

    def leave(self, live: Mapping[str, Any]) -> None:
        if self._values:
            self._left = {name: repr(value) for name, value in live.items()}
