"""Optimizer updates, gradient accumulation, clipping, mixed precision and the EMA, against a plain loop."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.tiny import At, Crashed
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import Result, schedules
from treadle.errors import DataError, NonFiniteError, SettingError


def network_without_dropout():
    model = tiny.network()
    model[3].p = 0.0
    return model


@pytest.mark.slow
@pytest.mark.parametrize("clip", [None, 0.3])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("make", [tiny.sgd, lambda model: torch.optim.AdamW(model.parameters(), 0.01)])
def test_without_randomness_it_gives_a_plain_loops_weights(make, precision, clip):
    model = network_without_dropout()
    data = tiny.loader(14)
    optimizer = make(model)
    scaler = torch.amp.GradScaler("cpu", enabled=precision == "fp16")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    losses = []
    for _ in range(3):
        total = 0
        for x, y in data:
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16 if precision == "fp16" else torch.bfloat16, precision != "fp32"):
                loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            total += loss.item() * len(y)
        scheduler.step()
        losses.append(total / 14)
    halving = schedules.per_epoch(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))
    run = tiny.trainer(network_without_dropout(), make, schedule=halving, clip=clip, precision=precision)
    history = run.fit(data, tiny.loader(), epochs=3)
    assert tiny.same(run.model, model)
    assert [row["train/loss"] for row in history] == losses


def gradient(data, model=None, **options):
    seen = []
    spy = At(0, lambda run: seen.extend(p.grad.flatten().clone() for p in run.model.parameters()), "on_gradients")
    run = tiny.trainer(model, callbacks=[spy], run_dir=None, **options)
    run.fit(DataLoader(data, len(data)), steps=1)
    return torch.cat(seen), run


def expected_gradient(loss_of, model=None):
    model = model or tiny.linear()
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss_of(model), list(model.parameters()))])


CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 7.0])
LOSSES = {
    "plain": cross_entropy,
    "class weights": nn.CrossEntropyLoss(CLASS_WEIGHTS),
    "ignored label": nn.CrossEntropyLoss(ignore_index=1),
    "partial": partial(cross_entropy, weight=CLASS_WEIGHTS, ignore_index=0, label_smoothing=0.2),
    "nll": nn.NLLLoss(CLASS_WEIGHTS),
    "sum": nn.CrossEntropyLoss(reduction="sum"),
    "own": lambda output, target: (output[:, 0] - target).abs().mean(),
}


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch", [1, 8])
@pytest.mark.parametrize("name", LOSSES)
def test_micro_batches_give_the_whole_batchs_gradient(name, micro_batch):
    x, y = tiny.points(12).tensors
    actual, _ = gradient(tiny.points(12), loss=LOSSES[name], micro_batch=micro_batch)
    assert torch.allclose(actual, expected_gradient(lambda model: LOSSES[name](model(x), y)), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_the_validation_loss_is_the_same_at_any_batch_size(name):
    x, y = tiny.points(23).tensors
    expected = LOSSES[name](tiny.linear()(x), y).item() / (23 if name == "sum" else 1)
    for size in (1, 7, 23):
        assert tiny.trainer(loss=LOSSES[name]).evaluate(tiny.loader(23, size))["loss"] == pytest.approx(
            expected, abs=1e-6
        )


def masked(model, batch, *, differ):
    x, mask = batch
    output = model(x)
    terms = {"near": (output[:, 0].square() * mask).sum() / mask.sum()}
    if differ:
        terms["far"] = (output[:, 1].abs() * (1 - mask)).sum() / (1 - mask).sum()
        terms["all"] = output[:, 2].square().mean()
    weight = {"near": mask.sum(), "far": (1 - mask).sum()} if differ else mask.sum()
    return Result(terms, weight=weight, logs={"mean": output.mean(0), "first": x[:, 0].mean()})


@pytest.mark.parametrize("differ", [False, True])
@pytest.mark.parametrize("valid", [[0, *range(10, 19)], range(10, 20), range(10)])
def test_each_term_counts_by_its_own_weight(valid, differ):
    x = tiny.points(20).tensors[0]
    mask = torch.zeros(20).index_fill(0, torch.tensor(valid), 1)
    objective = partial(masked, differ=differ)
    actual, run = gradient(TensorDataset(x, mask), objective=objective, micro_batch=10)
    assert torch.allclose(
        actual, expected_gradient(lambda m: sum(objective(m, (x, mask)).loss.values())), rtol=0, atol=1e-6
    )
    whole = objective(tiny.linear(), (x, mask))
    row = run.history[0]
    expected = {
        **whole.loss,
        "loss": sum(whole.loss.values()),
        "mean/2": whole.logs["mean"][2],
        "first": x[:, 0].mean(),
    }
    for name, value in expected.items():
        assert row[f"train/{name}"] == pytest.approx(value.item(), abs=1e-6)


def test_weighing_terms_ahead_moves_no_batchnorm_statistics():
    data = TensorDataset(tiny.points(20).tensors[0], (torch.arange(20) % 3 == 0).float())
    runs = [
        gradient(data, tiny.network(), objective=partial(masked, differ=d), micro_batch=10)[1] for d in (False, True)
    ]
    assert tiny.same(*(dict(run.model.named_buffers()) for run in runs))


@pytest.mark.parametrize(
    "options",
    [
        {"loss": nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)},
        {
            "objective": lambda m, b: Result(
                0.5 * (m(b[0]).square().sum(1) * b[1] / b[1].sum()).sum(), weight=b[1].sum()
            )
        },
        {"objective": lambda m, b: Result(m(b[0]).mean() if b[1].any() else torch.tensor(0.0), weight=b[1].sum())},
    ],
)
def test_a_batch_in_which_every_label_is_ignored_weighs_nothing(options):
    data = DataLoader(TensorDataset(tiny.points(8).tensors[0], torch.arange(8) // 4), 4)
    run = tiny.trainer(callbacks=[At(1, lambda run: untouched.append(tiny.same(run.model, start)))], **options)
    start = tiny.weights(run.model)
    untouched = []
    history = run.fit(data, data, epochs=2)
    assert untouched == [True]
    assert all(math.isfinite(value) for row in history + tiny.logged() for value in row.values())
    assert all(parameter.isfinite().all() for parameter in run.model.parameters())


@pytest.mark.parametrize("fault", ["loss is nan", "gradient is not finite"])
def test_a_nan_stops_the_run_names_its_samples_and_poisons_nothing(fault):
    def objective(model, batch):
        loss = cross_entropy(model(batch[0]), batch[1])
        if is_broken and torch.equal(batch[0], tiny.points(12).tensors[0][8:]):
            return loss * math.nan if fault == "loss is nan" else loss + (0 * loss).sqrt()
        return loss

    is_broken = True
    run = tiny.trainer(objective=objective, checkpoint_every=1, ema=0.9)
    with pytest.raises(NonFiniteError, match=f"step 3 the {fault}. Its samples: 8, 9, 10, 11"):
        run.fit(tiny.loader(), epochs=2)
    saved = [load_file(path) for path in Path("run").rglob("[me]*.safetensors")]
    assert all(value.isfinite().all() for state in [*saved, run.model.state_dict()] for value in state.values())
    assert (tiny.record()["status"], tiny.logged(key="step")) == ("failed", [1, 2])
    assert "step 3" in tiny.record()["reason"]
    is_broken = False
    assert len(tiny.trainer(objective=objective, ema=0.9).fit(tiny.loader(), epochs=2, accept_changes=True)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflow", [1, 3])
def test_an_fp16_overflow_skips_the_update_and_halves_the_scale(overflow, fused):
    def fit(folder, crash_at=None):
        def objective(model, batch):
            return cross_entropy(model(batch[0]), batch[1]) * (1e6 if run.step + 1 == overflow else 0.01)

        run = tiny.trainer(
            optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, fused=fused),
            objective=objective,
            precision="fp16",
            ema=0.5,
            schedule=schedules.milestones(epochs=[1]),
            checkpoint_every=1,
            callbacks=[At(crash_at)],
            run_dir=folder,
        )
        run.fit(tiny.loader(), epochs=2)

    with pytest.raises(Crashed):
        fit("run", overflow + 1)
    before, after = tiny.checkpoints("run")
    for name in ("model.safetensors", "ema.safetensors"):
        assert tiny.same(load_file(before / name), load_file(after / name))
    fit("run")
    fit("whole")
    assert tiny.result("run") == tiny.result("whole")
    assert tiny.logged(key="loss_scale") == [65536] * overflow + [32768] * (6 - overflow)
    assert tiny.logged(key="skipped") == [step == overflow for step in range(1, 7)]
    assert tiny.logged(key="lr") == pytest.approx([0.1] * 3 + [0.01] * 3)


def test_a_gradient_that_no_scale_can_save_is_no_overflow():
    run = tiny.trainer(objective=lambda model, batch: (0 * model(batch[0]).float().sum()).sqrt(), precision="fp16")
    with pytest.raises(NonFiniteError, match="gradient is not finite"):
        run.fit(tiny.loader(), steps=100)


def test_the_gradient_hook_sees_unscaled_unclipped_gradients_and_may_change_them():
    x, y = tiny.points(12).tensors
    actual, _ = gradient(tiny.points(12), precision="fp16", clip=1e-3)
    assert torch.allclose(actual, expected_gradient(lambda model: cross_entropy(model(x), y)), atol=1e-3)
    run = tiny.trainer(callbacks=[At(0, lambda run: [p.grad.zero_() for p in run.model.parameters()], "on_gradients")])
    run.fit(tiny.loader(), steps=1)
    assert tiny.same(run.model, tiny.linear())


def test_the_average_is_the_weighted_mean_of_the_steps_and_is_validated():
    run = tiny.trainer(network_without_dropout(), ema=0.8, monitor=["val/loss", "val_ema/loss"])
    steps = [copy.deepcopy(run.model.state_dict()) for _ in run.fit_steps(tiny.loader(), tiny.loader(), epochs=2)]
    shares = [0.8 ** (5 - step) for step in range(6)]
    assert tiny.same(run.model, steps[-1])
    run.load("ema")
    for name in ("0.weight", "1.running_var"):
        mean = sum(share * step[name] for share, step in zip(shares, steps, strict=True)) / sum(shares)
        assert torch.allclose(run.model.state_dict()[name], mean, atol=1e-6)
    assert run.evaluate(tiny.loader())["loss"] == run.history[-1]["val_ema/loss"]
    run.load("best:val_ema/loss")
    assert run.evaluate(tiny.loader())["loss"] == min(row["val_ema/loss"] for row in run.history)


def test_a_single_sample_for_batchnorm_names_drop_last():
    with pytest.raises(DataError, match="drop_last=True"):
        tiny.trainer(tiny.network()).fit(tiny.loader(9), epochs=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": partial(mse_loss, reduction="none")}, "reduction='none'"),
        ({"objective": lambda model, batch: model(batch[0])}, r"shape \(4, 3\)"),
        ({"objective": lambda model, batch: (model(batch[0]).sum(), 1)}, "treadle.Result"),
        ({"objective": lambda model, batch: Result(model(batch[0]).sum(), weight=batch[1])}, "one number"),
        (
            {"objective": lambda model, batch: Result({"a": model(batch[0]).sum()}, weight={"b": 1})},
            r"weights for \['b'\]",
        ),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "another model"),
        ({"optimizer": lambda model: torch.optim.LBFGS(model.parameters())}, "update="),
        ({"precision": "16"}, "fp32, tf32, bf16, fp16"),
        ({"compile": "fast"}, "False, True or 'graphs'"),
        ({"device": "gpu"}, "no device"),
        ({"checkpoint_every": "soon"}, "no interval"),
        ({"accumulate_grad_batches": 4}, "whole update's batch size"),
        ({"clips": 1}, "Did you mean 'clip'"),
        ({"optimizer": torch.optim.Adam}, "made for the model"),
        ({"loss": nn.CrossEntropyLoss}, r"an instance: CrossEntropyLoss\(\)"),
        ({"loss": "mse"}, "a function or a module"),
        ({"metrics": [treadle.metrics.Accuracy()]}, "a dict by name"),
        ({"callbacks": treadle.callbacks.EarlyStop()}, r"a list, such as \[EarlyStop"),
        ({"objective": lambda model, batch: {"loss": model(batch[0]).sum(), "acc": 1.0}}, "Result.loss, logs="),
        ({"micro_batch": 0}, "1 or more"),
        ({"ema": 1}, "between 0 and 1"),
        ({"model": nn.LazyLinear(3)}, "lazy layers"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer(**options).fit(tiny.loader(), epochs=1)


def test_a_teacher_in_the_objective_keeps_its_mode():
    class Distil(nn.Module):
        def forward(self, model, batch):
            return mse_loss(model(batch[0]), self.teacher(batch[0]))

    objective = Distil()
    objective.teacher = tiny.network().eval().requires_grad_(False)
    tiny.trainer(objective=objective).fit(tiny.loader(), tiny.loader(), epochs=2)
    assert tiny.same(objective.teacher, tiny.network())


def test_micro_batches_leave_batchnorm_no_single_sample():
    assert tiny.trainer(tiny.network(), micro_batch=3).fit(tiny.loader(7, 7), epochs=1)[0]["train/samples"] == 7


def test_a_backward_pass_in_the_objective_and_a_list_of_loaders_get_advice():
    def objective(model, batch):
        (loss := model(batch[0]).exp().sum()).backward()
        return loss

    with pytest.raises(RuntimeError, match="must not call backward"):
        tiny.trainer(objective=objective).fit_steps(tiny.loader(), epochs=1).send(None)
    with pytest.raises(SettingError, match="given by name"):
        tiny.trainer().fit(tiny.loader(), [tiny.loader()] * 2, epochs=1)


@pytest.mark.parametrize("hook", ["on_eval", "on_end"])
def test_a_callback_that_looks_at_validation_data_leaves_batchnorm_alone(hook):
    look = tiny.At(3, lambda trainer: trainer.model(torch.ones(5, 4)), hook)
    runs = [
        tiny.trainer(tiny.network(), run_dir=str(len(extra_callbacks)), callbacks=extra_callbacks)
        for extra_callbacks in ([], [look])
    ]
    for run in runs:
        run.fit(tiny.loader(), epochs=1)
    assert tiny.same(runs[0].model, runs[1].model)


@pytest.mark.parametrize("before", ["highest", "medium"])
def test_tf32_leaves_torchs_own_switch_as_it_was(before):
    seen = []
    torch.set_float32_matmul_precision(before)
    try:
        look = tiny.At(1, lambda _: seen.append(torch.backends.cuda.matmul.allow_tf32))
        tiny.trainer(precision="tf32", callbacks=[look]).fit(tiny.loader(), epochs=1)
        assert (seen, torch.get_float32_matmul_precision()) == ([True], before)
    finally:
        torch.set_float32_matmul_precision("highest")
