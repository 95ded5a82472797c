"""Learning rate schedules, against torch's schedulers."""

import pytest
import torch
from support import tiny
from torch.optim import lr_scheduler

from treadle import callbacks, schedules
from treadle.errors import SettingError


def rates(schedule):
    tiny.trainer(schedule=schedule).fit(tiny.loader(), epochs=7)
    return tiny.logged(key="lr")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (schedules.cosine(floor=0.1), lambda o: lr_scheduler.CosineAnnealingLR(o, 21, 0.01)),
        (schedules.cosine(restart_epochs=2), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 6)),
        (schedules.cosine(restart_epochs=1, growth=2), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3, 2)),
        (schedules.polynomial(0.9), lambda o: lr_scheduler.PolynomialLR(o, 21, 0.9)),
        (schedules.one_cycle(), lambda o: lr_scheduler.OneCycleLR(o, 0.1, 21)),
        (schedules.milestones(epochs=[2, 5]), lambda o: lr_scheduler.MultiStepLR(o, [6, 15])),
        (schedules.milestones(shares=[0.5], factor=0.2), lambda o: lr_scheduler.MultiStepLR(o, [11], 0.2)),
        (schedules.warmup(steps=5), lambda o: lr_scheduler.LinearLR(o, 1 / 5, total_iters=4)),
        (schedules.warmup(epochs=2), lambda o: lr_scheduler.LinearLR(o, 1 / 6, total_iters=5)),
        (schedules.warmup(share=1 / 3), lambda o: lr_scheduler.LinearLR(o, 1 / 7, total_iters=6)),
        (lambda step: 0.9**step, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (schedules.per_epoch(lambda o: lr_scheduler.StepLR(o, 2)), lambda o: lr_scheduler.StepLR(o, 6)),
        (
            [schedules.warmup(steps=5), schedules.per_step(lambda o: lr_scheduler.ExponentialLR(o, 0.9))],
            lambda o: lr_scheduler.LambdaLR(o, lambda step: min((step + 1) / 5, 1) * 0.9**step),
        ),
    ],
)
def test_the_rates_are_torchs(ours, theirs):
    scheduler = theirs(tiny.sgd(tiny.linear()))
    expected = []
    for _ in range(21):
        expected.append(scheduler.get_last_lr()[0])
        scheduler.step()
    assert rates(ours) == pytest.approx(expected, rel=1e-9)


def test_each_group_keeps_its_own_rate():
    groups = lambda m: torch.optim.SGD([{"params": [m.weight]}, {"params": [m.bias], "lr": 1.0}], 0.1)  # noqa: E731
    tiny.trainer(optimizer=groups, schedule=schedules.warmup(steps=2)).fit(tiny.loader(), steps=2)
    assert [(row["lr"], row["lr/1"]) for row in tiny.logged()] == [(0.05, 0.5), (0.1, 1.0)]


def test_a_plateau_drops_restores_the_best_and_stops():
    class Spy(callbacks.Callback):
        def on_step(self, trainer):
            after_step.append(tiny.weights(trainer.model))

        def on_eval(self, trainer, scores):
            after_eval.append(tiny.weights(trainer.model))

    after_step = []
    after_eval = []
    plateau = schedules.plateau("val/score", 2, factor=0.5, restore_best=True, max_drops=1)
    run = tiny.scripted([1, 2, 2, 1, 1, 1, 9], schedule=plateau, callbacks=[Spy()])
    history = run.fit(tiny.loader(4), tiny.loader(), epochs=9)
    assert [row["lr"] for row in history] == [0.1] * 4 + [0.05] * 2
    assert tiny.same(after_eval[3], after_step[1])
    assert "stalled again after 1 drops" in tiny.record()["reason"]
    run.load("best")
    assert run.evaluate(tiny.loader())["loss"] == min(row["val/loss"] for row in history)


def test_a_plateau_may_watch_a_training_value():
    assert rates(schedules.plateau("train/loss", 3, min_delta=10))[::3] == pytest.approx([0.1] * 4 + [0.01] * 3)


def test_mistakes_are_named():
    optimizer = tiny.sgd(model := tiny.linear())
    rising = schedules.per_epoch(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max"))
    for make, message in [
        (lambda: tiny.trainer(model, optimizer, schedule=lr_scheduler.StepLR(optimizer, 1)), "per_step.*per_epoch"),
        (lambda: tiny.trainer(schedule=schedules.per_step(lr_scheduler.StepLR(optimizer, 1))), "another optimizer"),
        (lambda: tiny.trainer(schedule=schedules.per_step(lr_scheduler.ReduceLROnPlateau)), "wrap it in per_epoch"),
        (lambda: tiny.trainer(schedule=rising).fit(tiny.loader(), tiny.loader(), epochs=1), "val/loss needs 'min'"),
        (lambda: tiny.trainer(schedule=schedules.cosine), "no schedule"),
        (lambda: tiny.trainer(callbacks=[schedules.cosine()]), "goes in schedule="),
        (lambda: schedules.warmup(steps=1, epochs=1), "exactly one of"),
        (lambda: schedules.milestones(shares=[30]), "from 0 to 1"),
        (lambda: schedules.milestones(epochs=30), "a list of epochs"),
        (lambda: schedules.milestones(epochs=[30], factor=-0.1), "factor=-0.1"),
    ]:
        with pytest.raises(SettingError, match=message):
            make()


def test_torchs_plateau_follows_the_trainers_monitor():
    plateau = schedules.per_epoch(lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0))
    history = tiny.scripted([1, 2, 1, 3], monitor="val/score", schedule=plateau).fit(
        tiny.loader(), tiny.loader(), epochs=4
    )
    assert [row["lr"] for row in history] == [0.1, 0.1, 0.1, 0.05]


def test_a_scheduler_on_the_wrong_clock_is_refused_unless_it_is_meant():
    def fit(**options):
        schedule = schedules.per_epoch(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 12), **options)
        return tiny.trainer(schedule=schedule).fit(tiny.loader(), epochs=4)

    with pytest.raises(SettingError, match=r"Use per_step.*check_length=False"):
        fit()
    assert len(fit(check_length=False)) == 4
