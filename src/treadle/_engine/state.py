"""Everything that a checkpoint holds, gathered from the engine's parts."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from treadle import _nest
from treadle._checkpoint.weights import weights_of
from treadle._engine.hooks import Hooks
from treadle._engine.identity import Identity, describe_tensors
from treadle._engine.ledger import Ledger
from treadle._engine.modes import TrainingMode
from treadle._engine.parallel import Parallel
from treadle._engine.plan import Plan, Progress
from treadle._engine.run_changes import RunChanges
from treadle._engine.script import Script
from treadle._engine.update import Updater
from treadle._engine.watch import Watch
from treadle.schedules._schedule import Schedule


@dataclass
class State:
    parallel: Parallel
    updater: Updater
    schedules: list[Schedule]
    hooks: Hooks
    watch: Watch
    script: Script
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
        describe_tensors(self.parallel.objective.model)  # refuses lazy layers
        optimizers.train()
        try:
            with self.mode.entered():
                self.changes.start()
                yield
        finally:
            self.changes.leave()
            self.script.leave()
            optimizers.train(False)

    def start(self, plan: Plan) -> Identity:
        """Become the state of a new run."""
        self.progress = Progress()
        self.watch.start(list(plan.val))
        if self.updater.average:
            self.updater.average.restart()
        self.script.content.sample(plan, self.script.seed.value)
        identity = self.script.describe(plan, self.watch.monitored)
        # An objective may read a value that differs by rank. Rank 0's is the one that is saved.
        identity = replace(identity, changeable=self.parallel.world.on_main(lambda: identity.as_dict()["changeable"]))
        self.identity = identity.as_dict()
        return identity

    def files(self, plan: Plan, ledger: Ledger) -> dict[str, Any]:
        """The state of each file of a checkpoint. Every rank must call this."""
        objective, updater, world = self.parallel.objective, self.updater, self.parallel.world
        optimizers, average = updater.optimizers, updater.average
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
            "best": self.watch.best,
            "terms": self.watch.terms,
            "objective": {
                name: value for name, value in weights_of(objective).items() if not name.startswith("model.")
            },
            **changes,
            "optimizers": optimizers.state_dict(),
            "training weights": {optimizers.names[p]: p for p in optimizers.parameters if optimizers.has_modes},
            "scaler": updater.scaler.state_dict(),
            "averaged": average.state_dict() if average else None,
            "streams": plan.train.state_dict(),
            "validation data": {name: feed.state_dict() for name, feed in plan.val.items()},
            "running": ledger.state_dict(),
            "callbacks": world.gather(self.hooks.state_dict()),
            "extras of last": scored["last"],
            "extras of ema": self.changes.extras(average.replacements()) if average else {},
        }
        return {"model": scored["model"], **({"ema": average.weights()} if average else {}), "state": state}
