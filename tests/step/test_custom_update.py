"""A user's `update` function, `torch.compile`, and halving the micro-batch when memory runs out."""

import copy
import math
import signal

import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from support.tiny import At, Crashed, noisy_run, result
from torch import nn
from torch.nn.functional import cross_entropy, softplus
from torch.utils.data import DataLoader

import treadle
from treadle import metrics, schedules
from treadle.errors import NonFiniteError, SettingError


def gan_update(model, batch, optimizers, *, noise=0.0):
    real = batch[0]
    fake = model["maker"](real.flip(1) + noise * torch.randn_like(real))
    judge = softplus(model["judge"](fake.detach())).mean() + softplus(-model["judge"](real)).mean()
    optimizers["judge"].zero_grad()
    judge.backward()
    optimizers["judge"].step()
    maker = softplus(-model["judge"](fake)).mean()
    optimizers["maker"].zero_grad()
    maker.backward()
    optimizers["maker"].step()
    return {"judge": judge, "maker": maker}


def gan_model_and_optimizers():
    treadle.seed(0)
    model = nn.ModuleDict({"maker": nn.Linear(4, 4), "judge": nn.Linear(4, 1)})
    return model, {name: tiny.sgd(part) for name, part in model.items()}


def _fit_gan(folder, at=None, noise=0.0):
    update = lambda *arguments: gan_update(*arguments, noise=noise)  # noqa: E731
    run = tiny.trainer(
        *gan_model_and_optimizers(), update=update, run_dir=folder, checkpoint_every=1, ema=0.5, callbacks=[at or At()]
    )
    run.fit(tiny.loader(16, 7), epochs=2)
    return tiny.weights(run.model)


@pytest.mark.slow
def test_two_optimizers_give_a_plain_loops_weights_on_one_process_and_on_three():
    model, optimizers = gan_model_and_optimizers()
    losses = [gan_update(model, batch, optimizers)["maker"].item() for _ in range(2) for batch in tiny.loader(16, 7)]
    assert tiny.same(_fit_gan("run"), model)
    assert tiny.logged(key="maker") == pytest.approx(losses, abs=1e-12)
    for weights in results_on(3, _fit_gan, "three"):
        assert all(torch.allclose(weights[name], value, atol=1e-6) for name, value in model.state_dict().items())


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 3])
def test_an_own_update_resumes_exactly(count):
    results_on(count, _fit_gan, "whole", noise=1.0)
    assert -9 in on_ranks(count, _fit_gan, "run", At(5, signal.SIGKILL), noise=1.0)[0]
    results_on(count, _fit_gan, "run", noise=1.0)
    assert result("run") == result("whole")


def descend(model, batch, optimizer):
    loss = cross_entropy(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    return loss


def test_schedules_clipping_and_validation_still_apply():
    common = {"clip": 0.1, "schedule": schedules.cosine(), "loss": cross_entropy, "run_dir": None}
    ours = tiny.trainer(**common)
    theirs = tiny.trainer(update=descend, **common)
    assert ours.fit(tiny.loader(), tiny.loader(), epochs=2) == theirs.fit(tiny.loader(), tiny.loader(), epochs=2)


def test_a_nan_in_an_own_update_stops_the_run_and_spares_the_weights():
    data = tiny.points(8)
    data.tensors[0][5] = math.nan
    run = tiny.trainer(update=descend)
    with pytest.raises(NonFiniteError, match="step 2"):
        run.fit(DataLoader(data, 4), epochs=1)
    assert run.model.weight.isfinite().all()


@pytest.mark.parametrize(
    "options", [{"micro_batch": 2}, {"precision": "fp16"}, {"parallel": "fsdp"}, {"compile": True}]
)
def test_what_needs_treadles_own_backward_is_refused(options):
    with pytest.raises(SettingError, match="update= takes over"):
        tiny.trainer(update=descend, **options)


@pytest.mark.slow
def test_a_compiled_objective_resumes_exactly_and_stays_close_to_an_eager_one():
    def objective(model, batch):
        was_compiled.append(torch.compiler.is_compiling())
        return cross_entropy(model(batch[0]), batch[1])

    def fit(folder, step=None, **options):
        torch.compiler.reset()
        return noisy_run(folder, at=At(step), compile=True, **{"callbacks": [At(step)], **options})

    fit("whole")
    with pytest.raises(Crashed):
        fit("run", 4)  # it resumes on the short batch, which a new process meets first
    fit("run")
    assert result("run") == result("whole")
    was_compiled = []
    runs = [tiny.trainer(objective=objective, compile=compiled, run_dir=None) for compiled in (False, True)]
    for run in runs:
        run.fit(tiny.loader(), epochs=1)
    assert (was_compiled[:3], was_compiled.count(True)) == ([False] * 3, 3)
    assert torch.allclose(runs[0].model.weight, runs[1].model.weight, atol=1e-6)


class LimitedMemory(nn.Sequential):
    """Runs out of memory after BatchNorm has moved, on more than three samples, from some step on."""

    def forward(self, x):
        output = super().forward(x)
        if self.is_cramped() and len(x) > 3:
            raise torch.OutOfMemoryError("out of memory")
        return output


def run_with_limited_memory(folder, data, *, since=0, at=None, **options):
    model = LimitedMemory(*copy.deepcopy(tiny.network()))
    model.is_cramped = lambda: run.step >= since
    run = tiny.trainer(
        model, run_dir=folder, checkpoint_every=1, callbacks=[At(at)], metrics={"f1": metrics.F1()}, **options
    )
    return run, run.fit(data(), tiny.loader(), epochs=2)


@pytest.mark.slow
@pytest.mark.parametrize("data", [lambda: tiny.loader(24, 12, num_workers=1), lambda: list(tiny.loader(24, 12))])
def test_running_out_of_memory_halves_the_micro_batch_on_request(data):
    with pytest.raises(torch.OutOfMemoryError, match="halve_on_oom=True"):
        run_with_limited_memory("refused", data)
    actual, history = run_with_limited_memory("a", data, halve_on_oom=True)
    expected, expected_history = run_with_limited_memory("b", data, micro_batch=3)
    assert tiny.same(actual.model, expected.model)
    assert history == expected_history
    assert [entry["change"][:19] for entry in tiny.record("a")["changes"]] == [
        "micro_batch: 12 -> ",
        "micro_batch: 6 -> 3",
    ]
    run_with_limited_memory("whole", data, since=1, halve_on_oom=True)
    with pytest.raises(Crashed):
        run_with_limited_memory("run", data, since=1, at=3, halve_on_oom=True)
    run_with_limited_memory("run", data, since=99, halve_on_oom=True)
    assert result("run") == result("whole")
