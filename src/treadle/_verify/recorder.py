"""Recording a digest of all that happens in a few training steps, in the order in which it happens."""

import json
from collections.abc import Generator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
from torch import nn

from treadle import _nest
from treadle._data.fingerprints.description import digest_of_batch
from treadle._engine.session import FitSession
from treadle._engine.trainer_state import TrainerState
from treadle._step.custom_update import CustomUpdater
from treadle._verify.comparison import EventKind, StepRecord
from treadle._verify.hidden_state import state_digests
from treadle.callbacks import Loop


class RecordingDone(SystemExit):
    """Ends the user's job once enough of it has run."""


class StepRecorder:
    """Stands between a `fit` and its loop, and writes a `StepRecord` for each step to `record_file`."""

    def __init__(self, folder: Path, last_step: int, record_file: Path) -> None:
        self.folder = folder
        """The run folder that the Trainer uses in place of its own."""
        self._last_step = last_step
        self._record_file = record_file
        self._record = StepRecord(events=[], state={})

    def follow(
        self, trainer: Loop, state: TrainerState, train: object, steps: Generator[FitSession, None, None]
    ) -> Generator[FitSession, None, None]:
        """Run the loop `steps` until the last step, write the records, and raise `RecordingDone`."""
        model = trainer.model
        objective = state.strategy.objective
        user_objects = {
            "dataset": getattr(train, "dataset", train),
            "model": model,
            "objective": objective.function,
            **state.callbacks.named,
        }
        outermost_module = model if isinstance(state.updater, CustomUpdater) else objective
        records: dict[int, StepRecord] = {}
        with closing(steps), ExitStack() as hooks:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
            record_inputs = partial(self._record_inputs, model, user_objects)
            hooks.enter_context(outermost_module.register_forward_pre_hook(record_inputs))
            for name, layer in model.named_modules():
                event = f"the output of {name or 'the model'} ({type(layer).__name__})"
                hooks.enter_context(layer.register_forward_hook(partial(self._record_output, event)))
            for session in steps:
                session.train_metrics.flush_steps()
                self._record_update(model, session.train_metrics.latest)
                records[trainer.step] = self._record
                self._record = StepRecord(events=[], state={})
                if trainer.step >= self._last_step:
                    break
        self._record_file.write_text(json.dumps(records), "utf-8")
        raise RecordingDone(0)
        yield  # makes this a generator, like the loop that it replaces

    def _record_inputs(
        self, model: nn.Module, user_objects: Mapping[str, object], _: nn.Module, arguments: tuple[object, ...]
    ) -> None:
        if not torch.is_grad_enabled():  # a validation
            return
        if not self._record["events"]:  # the step's first forward pass
            self._record["state"] = state_digests(user_objects)
            weights = {f"{name}, before the step,": value for name, value in model.state_dict().items()}
            self._add_events(weights, "weights before")
        fields = _nest.leaves(arguments[:1])
        self._add_events({f"field {index} of the batch": field for index, field in enumerate(fields)}, "batch")

    def _record_output(self, event: str, layer: nn.Module, inputs: object, output: object) -> None:
        if torch.is_grad_enabled():
            self._add_events({event: output})

    def _record_update(self, model: nn.Module, step_values: Mapping[str, float]) -> None:
        self._add_events({"the loss": step_values.get("loss")})
        self._add_events({f"the gradient of {name}": param.grad for name, param in model.named_parameters()})
        self._add_events({f"the step's {name}": value for name, value in step_values.items()})
        self._add_events({f"{name}, after the update,": value for name, value in model.state_dict().items()})

    def _add_events(self, values: Mapping[str, object], kind: EventKind = "computed") -> None:
        dense = _nest.map_tensors(lambda tensor: tensor.detach().to_dense().cpu(), values)
        self._record["events"] += [(kind, event, digest_of_batch(value)) for event, value in dense.items()]
