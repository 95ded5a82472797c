"""What `hydra.utils.instantiate` builds goes straight to the Trainer."""

import dataclasses
from functools import partial

import pytest
import torch
from hydra.utils import instantiate
from omegaconf import OmegaConf
from support import tiny
from torch.optim.lr_scheduler import ChainedScheduler, LinearLR, MultiStepLR, SequentialLR, StepLR

import treadle
from treadle.errors import SettingError

JOB = """
beta: 0.8
trainer:
  optimizer: {_target_: torch.optim.AdamW, _partial_: true, lr: 0.05, betas: ["${beta}", 0.9]}
  loss: {_target_: torch.nn.CrossEntropyLoss}
  metrics:
    f1: {_target_: treadle.metrics.F1, _args_: [[a, b, c]]}
  monitor: {day/f1: max, night/loss: min}
  callbacks:
    stop: {_target_: treadle.callbacks.EarlyStop, monitor: day/loss}
    marks: {_target_: test_hydra.Marks, steps: [2, 5]}
    counter: {_target_: test_hydra.Counter}
    unused: null
  schedule:
    - {_target_: treadle.schedules.milestones, epochs: [1]}
    - _target_: treadle.schedules.per_step
      scheduler:
        _target_: torch.optim.lr_scheduler.SequentialLR
        _partial_: true
        milestones: [2]
        schedulers:
          - {_target_: torch.optim.lr_scheduler.LinearLR, _partial_: true, total_iters: 2}
          - {_target_: torch.optim.lr_scheduler.MultiStepLR, _partial_: true, milestones: [1, 3], gamma: 0.5}
val:
  day: {_target_: support.tiny.loader, count: 4}
  night: {_target_: support.tiny.loader, count: 8}
"""


class Marks:
    def __init__(self, steps):
        self.steps = steps
        self.seen = []

    def on_step(self, trainer):
        if trainer.step in self.steps:
            self.seen.append(trainer.step)


@dataclasses.dataclass
class Counter:
    calls: int = 0

    def on_step(self, trainer):
        self.calls += 1


def fit(folder, *overrides, crash_at=None):
    config = OmegaConf.merge(OmegaConf.create(JOB), OmegaConf.from_dotlist(overrides))
    config.trainer.callbacks.crash = {"_target_": "support.tiny.At", "step": crash_at}
    options = {"run_dir": folder, "checkpoint_every": 1, "quiet": True, "device": "cpu"}
    trainer = treadle.Trainer(tiny.linear(), **instantiate(config.trainer), **options)
    trainer.fit(tiny.loader(), instantiate(config.val), epochs=2)
    return trainer


def test_a_job_that_hydra_builds_trains_as_the_same_job_written_out():
    model = tiny.linear()
    optimizer = torch.optim.AdamW(model.parameters(), 0.05, betas=(0.8, 0.9))
    scheduler = SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), MultiStepLR(optimizer, [1, 3], 0.5)], [2])
    schedule = [treadle.schedules.milestones(epochs=[1]), treadle.schedules.per_step(scheduler)]
    tiny.trainer(model, optimizer, schedule=schedule).fit(tiny.loader(), epochs=2)
    trainer = fit("hydra")
    assert tiny.same(trainer.model, model)
    assert {"day/f1/a", "night/f1"} <= trainer.history[-1].keys()
    assert list(tiny.record("hydra")["best"]) == ["day/f1", "night/loss"]


def test_it_resumes_exactly_and_refuses_another_value_in_a_list():
    with pytest.raises(tiny.Crashed):
        fit("broken", crash_at=4)
    with pytest.raises(SettingError, match=r"betas \[0\.8, 0\.9\], not \[0\.7, 0\.9\]"):
        fit("broken", "beta=0.7")
    fit("broken")
    fit("whole")
    assert tiny.result("broken") == tiny.result("whole")


def test_a_list_config_that_an_optimizer_keeps_is_saved_and_compared():
    def with_betas(first, epochs):
        model = tiny.linear()
        betas = OmegaConf.create({"first": first, "betas": ["${first}", 0.9]}).betas
        optimizer = torch.optim.Adam([{"params": model.parameters(), "betas": betas}])
        return tiny.trainer(model, optimizer).fit(tiny.loader(), epochs=epochs)

    with_betas(0.8, 1)
    with pytest.raises(SettingError, match=r"betas \[0\.8, 0\.9\], not \[0\.7, 0\.9\]"):
        with_betas(0.7, 2)
    assert len(with_betas(0.8, 2)) == 2


def test_lists_of_callbacks_and_monitors():
    callbacks = instantiate([{"_target_": "test_hydra.Marks", "steps": [2]}])
    monitor = OmegaConf.create(["val/loss", "train/loss"])
    tiny.trainer(callbacks=callbacks, monitor=monitor).fit(tiny.loader(), tiny.loader(), epochs=1)
    assert callbacks[0].seen == [2]
    assert list(tiny.record()["best"]) == ["val/loss", "train/loss"]


def test_a_list_of_validation_loaders_is_asked_for_names():
    with pytest.raises(SettingError, match="given by name"):
        tiny.trainer().fit(tiny.loader(), instantiate([{"_target_": "support.tiny.loader"}]), epochs=1)


@pytest.mark.parametrize(
    "schedule",
    [partial(StepLR, step_size=2), [StepLR], partial(ChainedScheduler, schedulers=[]), lambda optimizer: None],
)
def test_a_function_that_makes_a_scheduler_must_say_what_it_counts(schedule):
    with pytest.raises(SettingError, match=r"counts steps or epochs.*per_step"):
        tiny.trainer(schedule=schedule)


def test_a_partial_of_a_function_of_the_model_gets_the_model():
    def make(model, lr):
        return torch.optim.SGD([model.bias], lr)

    trainer = tiny.trainer(optimizer=partial(make, lr=0.1))
    assert trainer.optimizer.param_groups[0]["params"] == [trainer.model.bias]


def test_several_partial_optimizers_are_refused():
    with pytest.raises(SettingError, match="which parameters"):
        tiny.trainer(optimizer=instantiate([{"_target_": "torch.optim.SGD", "_partial_": True}] * 2))
