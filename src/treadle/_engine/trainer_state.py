"""Everything that a checkpoint holds, gathered from the engine's parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import _nest
from treadle._checkpoint.weights import weights_of
from treadle._engine.callback_list import CallbackList
from treadle._engine.changes.tracker import RunChanges
from treadle._engine.plan import FitPlan, Progress
from treadle._engine.resume.script_signature import ScriptSignature
from treadle._engine.resume.signature import ResumeSignature, describe_tensors
from treadle._scoring.best_tracker import BestTracker
from treadle._scoring.train_metrics import TrainMetrics
from treadle._step.strategy import Strategy
from treadle._step.train_eval_modes import TrainingMode
from treadle._step.updater import Updater
from treadle.schedules._schedule import Schedule


@dataclass
class TrainerState:
    strategy: Strategy
    updater: Updater
    schedules: list[Schedule]
    callbacks: CallbackList
    best_tracker: BestTracker
    script: ScriptSignature
    changes: RunChanges
    mode: TrainingMode
    progress: Progress = field(default_factory=Progress)
    identity: dict[str, Any] = field(default_factory=dict)
    was_behind: bool = False
    """Whether the last `fit` was an earlier stage of a script whose run has gone further."""
    trained_to: int = 0
    """The last step that this process has trained."""

    @contextmanager
    def fitting(self) -> Iterator[None]:
        """Around a whole `fit`. What differs between its end and the next one's start is the script's own edit."""
        optimizers = self.updater.optimizers
        describe_tensors(self.strategy.objective.model)  # refuses lazy layers
        optimizers.train()
        try:
            with self.mode.entered():
                self.changes.start()
                yield
        finally:
            self.changes.leave()
            self.script.leave()
            optimizers.train(False)

    def start(self, plan: FitPlan) -> ResumeSignature:
        """Become the state of a new run."""
        self.progress = Progress()
        self.best_tracker.start(list(plan.val))
        if self.updater.ema:
            self.updater.ema.restart()
        self.script.content.sample(plan, self.script.seed.value)
        identity = self.script.describe(plan, self.best_tracker.monitored)
        # An objective may read a value that differs by rank. Rank 0's is the one that is saved.
        identity = replace(identity, changeable=self.strategy.world.on_main(lambda: identity.as_dict()["changeable"]))
        self.identity = identity.as_dict()
        return identity

    def files(self, plan: FitPlan, train_metrics: TrainMetrics) -> dict[str, Any]:
        """The state of each file of a checkpoint. Every rank must call this."""
        objective, updater, world = self.strategy.objective, self.updater, self.strategy.world
        optimizers, ema = updater.optimizers, updater.ema
        changes = self.changes.state_dict(world)
        with optimizers.evaluating(exactly=True):
            scored = {"model": weights_of(objective.model), "last": self.changes.extras({})}
            if optimizers.has_modes:
                scored = _nest.map_tensors(lambda tensor: tensor.detach().clone(), scored)
        state = {
            "identity": self.identity,
            "script seed": self.script.seed.from_script,
            "content": self.script.content.state_dict(),
            "progress": dict(vars(self.progress)),
            "best": self.best_tracker.best,
            "terms": self.best_tracker.terms,
            "objective": {
                name: value for name, value in weights_of(objective).items() if not name.startswith("model.")
            },
            **changes,
            "optimizers": optimizers.state_dict(),
            "training weights": {optimizers.names[p]: p for p in optimizers.parameters if optimizers.has_modes},
            "scaler": updater.scaler.state_dict(),
            "averaged": ema.state_dict() if ema else None,
            "streams": plan.train.state_dict(),
            "validation data": {name: feed.state_dict() for name, feed in plan.val.items()},
            "running": train_metrics.state_dict(),
            "callbacks": world.gather(self.callbacks.state_dict()),
            "extras of last": scored["last"],
            "extras of ema": self.changes.extras(ema.replacements()) if ema else {},
        }
        return {"model": scored["model"], **({"ema": ema.weights()} if ema else {}), "state": state}
