"""Warmup-stable-decay, and a schedule for each optimizer."""

import pytest
import torch
from support import tiny

from treadle import schedules
from treadle.errors import SettingError


@pytest.mark.parametrize(("shape", "decay_type"), [("linear", "linear"), ("sqrt", "1-sqrt"), ("cosine", "cosine")])
def test_warmup_stable_decay_cools_down_as_hugging_faces_does(shape, decay_type):
    from transformers.optimization import _get_wsd_scheduler_lambda as oracle

    schedule = schedules.warmup_stable_decay(warmup_steps=4, decay_share=0.25, floor=0.1, shape=shape)
    tiny.trainer(schedule=schedule).fit(tiny.loader(), steps=20)
    phases = {"num_warmup_steps": 4, "num_stable_steps": 11, "num_decay_steps": 5}
    options = {"warmup_type": "linear", "decay_type": decay_type, "min_lr_ratio": 0.1, "num_cycles": 0.5}
    factors = [0.25, 0.5, 0.75, 1.0] + [oracle(step, **phases, **options) for step in range(4, 20)]
    assert tiny.logged(key="lr") == pytest.approx([0.1 * factor for factor in factors])


def two_optimizers(model):
    return {"weight": torch.optim.SGD([model.weight], 1.0), "bias": torch.optim.SGD([model.bias], 0.5)}


def run(folder="run", at=None, **by_name):
    halving = schedules.per_step(lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    schedule = by_name or {"weight": schedules.polynomial(1.0), "bias": [halving, schedules.warmup(steps=2)]}
    trainer = tiny.trainer(
        optimizer=two_optimizers, run_dir=folder, schedule=schedule, callbacks=[at or tiny.At()], checkpoint_every=1
    )
    trainer.fit(tiny.loader(), steps=4)


def test_each_optimizer_follows_its_own_schedule_through_a_resume():
    with pytest.raises(tiny.Crashed):
        run(at=tiny.At(3))
    run()
    assert tiny.logged(key="lr") == [1, 0.75, 0.5, 0.25]
    assert tiny.logged(key="lr/1") == [0.25, 0.25, 0.125, 0.0625]


def test_a_schedule_for_no_optimizer_or_for_another_than_before_is_refused():
    with pytest.raises(SettingError, match="no optimizer 'weights'"):
        run(weights=schedules.cosine())
    run(weight=schedules.cosine())
    assert tiny.logged(key="lr/1") == [0.5] * 4
    with pytest.raises(SettingError, match="optimizers"):
        run(bias=schedules.cosine())
