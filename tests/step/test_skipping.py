"""`skip_nonfinite=`."""

import math

import pytest
import torch
from support import processes, tiny
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import metrics
from treadle.errors import NonFiniteError


class Named(TensorDataset):
    def sample_name(self, index):
        return f"photo-{index}.png"


def spoiled():
    inputs, targets = tiny.points(24).tensors
    inputs[13, 2] = math.nan
    return DataLoader(Named(inputs, targets), 6)


def normed():
    treadle.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.05)


def run(folder="run", at=None, limit=2, **options):
    trainer = tiny.trainer(
        normed(),
        adam,
        run_dir=folder,
        skip_nonfinite=limit,
        metrics={"accuracy": metrics.Accuracy()},
        callbacks=[at or tiny.At()],
        checkpoint_every=1,
        ema=0.9,
        **options,
    )
    trainer.fit(spoiled(), tiny.loader(), epochs=2)
    return trainer


def test_a_skipped_step_is_as_if_the_plain_loop_had_left_its_batch_out():
    trainer = run()
    model = normed()
    optimizer = adam(model)
    for inputs, targets in [*spoiled(), *spoiled()]:
        if inputs.isfinite().all():
            optimizer.zero_grad()
            cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    assert tiny.same(trainer.model, model)
    assert [row["train/samples"] for row in trainer.history] == [18, 18]
    assert all(math.isfinite(value) for row in trainer.history for value in row.values())
    assert tiny.logged(key="skipped") == [None, None, 1, None] * 2
    samples = [f"photo-{index}.png" for index in range(12, 18)]
    assert tiny.record()["skipped_steps"] == [
        {"step": step, "problem": "the loss is nan", "suspects": ["photo-13.png"], "samples": samples}
        for step in (3, 7)
    ]


def test_one_more_than_the_limit_stops_the_run_which_goes_on_with_a_higher_one():
    with pytest.raises(NonFiniteError, match=r"(?s)step 7.*skip_nonfinite.*photo-13"):
        run(limit=1)
    run()
    run("unbroken")
    assert tiny.result("run") == tiny.result("unbroken")
    assert tiny.record()["skipped_steps"] == tiny.record("unbroken")["skipped_steps"]


def test_a_gradient_that_is_not_finite_is_skipped_too():
    def objective(model, batch):
        return (model(batch[0]).square().mean() * (trainer.step != 1)).sqrt()  # the root's slope at 0 is infinite

    trainer = tiny.trainer(objective=objective, skip_nonfinite=1, clip=1.0)
    trainer.fit(tiny.loader(), epochs=1)
    assert tiny.logged(key="skipped") == [None, 1, None]
    assert tiny.record()["skipped_steps"][0]["problem"] == "the gradient is not finite"
    assert trainer.model.weight.isfinite().all()


def broken_and_unbroken(parallel):
    run("unbroken", parallel=parallel)
    with pytest.raises(tiny.Crashed):
        run("broken", tiny.At(7), parallel=parallel)
    run("broken", parallel=parallel)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_ranks_bad_sample_skips_the_step_on_all(parallel):
    processes.results_on(3, broken_and_unbroken, parallel)
    assert tiny.result("broken") == tiny.result("unbroken")
    assert [entry["suspects"] for entry in tiny.record("broken")["skipped_steps"]] == [["photo-13.png"]] * 2


class Centred(nn.Linear):
    centre = 0.0

    def forward(self, inputs):
        self.centre = 0.9 * self.centre + 0.1 * inputs.mean()
        return super().forward(inputs - self.centre)


def test_a_skipped_step_leaves_nothing_in_attributes_or_in_the_ema():
    inputs, targets = tiny.points(8).tensors
    inputs[0] = math.nan
    trainer = tiny.trainer(Centred(4, 3), skip_nonfinite=1, ema=0.999)
    losses = [values["loss"] for values in trainer.fit_steps(DataLoader(TensorDataset(inputs, targets), 4), steps=2)]
    assert math.isnan(losses[0]) and math.isfinite(losses[1])
    after_one_update = tiny.weights(trainer.model)
    trainer.load("ema")
    assert tiny.same(trainer.model, after_one_update)
