"""Everything that a checkpoint holds, gathered from the engine's parts and handed back to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import Checkpoint
from treadle._checkpoint.weights import load_weights, shaped_like, weights_of
from treadle._data.indexed import Indexed
from treadle._engine.hooks import Hooks
from treadle._engine.identity import Identity, describe_layers, describe_tensors
from treadle._engine.ledger import Ledger
from treadle._engine.parallel import Parallel
from treadle._engine.plan import Plan, Progress
from treadle._engine.update import Updater
from treadle._engine.watch import Watch
from treadle.schedules._schedule import Schedule
from treadle.schedules._torch import TorchSchedule


@dataclass
class State:
    parallel: Parallel
    updater: Updater
    schedules: list[Schedule]
    hooks: Hooks
    watch: Watch
    seed: int
    settings: Mapping[str, Any]
    progress: Progress = field(default_factory=Progress)
    identity: dict[str, Any] = field(default_factory=dict)
    _asked: dict[str, Any] = field(default_factory=dict)
    _left: dict[str, Any] = field(default_factory=dict)
    _layers: dict[str, str] | None = None

    def start(self, plan: Plan) -> Identity:
        """Become the state of a new run."""
        objective, updater = self.parallel.objective, self.updater
        self.progress = Progress()
        self.watch.start(list(plan.val))
        if updater.average:
            updater.average.restart()
        # An earlier `fit` may have moved the optimizer's rate, or a layer. Only the user's own edits are changes.
        live = updater.optimizers.describe_settings()
        self._asked |= {name: value for name, value in live.items() if repr(self._left.get(name, ...)) != repr(value)}
        self._layers = self._layers or describe_layers(objective.model)
        fixed = {"seed": self.seed, **plan.train.describe(), **updater.optimizers.describe_kind()}
        fixed |= {"validation sets": list(plan.val), "monitor": self.watch.monitored}
        fixed |= {f"{name} {key}": value for name, feed in plan.val.items() for key, value in feed.describe().items()}
        changeable = {**self._asked, **self.hooks.describe(), **(objective.rule.describe() if objective.rule else {})}
        changeable |= {"frozen parameters": sum(not p.requires_grad for p in objective.model.parameters())}
        changeable |= {"clip": updater.clip, "ema": updater.average and updater.average.decay}
        changeable |= {
            "validate_every": f"{plan.validate_every.count} {plan.validate_every.unit[:-1]}(s)",
            "": self.settings,
        }
        identity = Identity(fixed, changeable, describe_tensors(objective.model), self._layers)
        self.identity = identity.as_dict()
        return identity

    def leave(self) -> None:
        self._left = self.updater.optimizers.describe_settings()

    def files(self, plan: Plan, ledger: Ledger) -> dict[str, Any]:
        """The state of each file of a checkpoint. Every rank must call this."""
        objective, updater = self.parallel.objective, self.updater
        state = {
            "identity": self.identity,
            "progress": dict(vars(self.progress)),
            "best": self.watch.best,
            "terms": self.watch.terms,
            "objective": {
                name: value for name, value in weights_of(objective).items() if not name.startswith("model.")
            },
            "optimizers": updater.optimizers.state_dict(),
            "scaler": updater.scaler.state_dict(),
            "streams": plan.train.state_dict(),
            "validation data": {name: feed.state_dict() for name, feed in plan.val.items() if isinstance(feed, Indexed)},
            "running": ledger.state_dict(),
            "callbacks": self.parallel.world.gather(self.hooks.state_dict()),
        }
        average = {"ema": updater.average.weights()} if updater.average else {}
        return {"model": weights_of(objective.model), **average, "state": state}

    def restore(self, checkpoint: Checkpoint, saved: Mapping[str, Any], plan: Plan, ledger: Ledger) -> None:
        """Take over all but the progress. Where the optimizer or the schedule has changed, the new settings win."""
        objective, updater, world = self.parallel.objective, self.updater, self.parallel.world
        before, now = saved["identity"]["changeable"], self.identity["changeable"]
        same_rates = all(
            before.get(key, now[key]) == now[key] for key in now if key.startswith(("optimizer", "schedule"))
        )
        load_weights(objective.model, tensorfile.read(checkpoint.path / "model.safetensors"), checkpoint.path)
        own = objective.state_dict()
        objective.load_state_dict({k: shaped_like(own[k], v) for k, v in saved["objective"].items() if k in own}, False)
        updater.optimizers.load_state_dict(saved["optimizers"], with_settings=same_rates)
        if updater.scaler.is_enabled():
            updater.optimizers.prepare_for_skipped_steps()
            if saved["scaler"]:
                updater.scaler.load_state_dict(saved["scaler"])
        if updater.average:
            updater.average.restart()
            if "ema.safetensors" in checkpoint.manifest["files"]:
                updater.average.load(tensorfile.read(checkpoint.path / "ema.safetensors"))
        self.watch.best, self.watch.terms = saved["best"], saved["terms"]
        plan.train.load_state_dict(saved["streams"])
        for name, feed in plan.val.items():
            if isinstance(feed, Indexed):
                feed.load_state_dict(saved.get("validation data", {}).get(name, []))
        ledger.load_state_dict(saved["running"])
        callbacks = saved["callbacks"][world.rank if len(saved["callbacks"]) == world.size else 0]
        self.hooks.load_state_dict(callbacks, skip=() if same_rates else TorchSchedule)
