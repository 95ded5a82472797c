"""The fast paths of a training step give the same bits as the usual ones."""

import functools

import numpy as np
import pytest
import torch
from support import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.functional import cross_entropy

from treadle import _seeding, callbacks
from treadle._step import fast_paths


@pytest.mark.parametrize("optimizer_class", [torch.optim.Adam, torch.optim.AdamW])
def test_a_fused_adam_gives_a_plain_loops_bits_without_calling_its_step(optimizer_class, monkeypatch):
    def optimizer(model):
        groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.3, "maximize": True}]
        return optimizer_class(groups, 0.1, (0.8, 0.9), weight_decay=0.2, fused=True)

    assert fast_paths._kernels_agree() and fast_paths._engine_agrees()
    oracle = tiny.linear()
    plain_optimizer = optimizer(oracle)
    for step, (inputs, labels) in enumerate([*tiny.loader()] * 3):
        oracle.bias.requires_grad = step >= 4
        plain_optimizer.zero_grad()
        cross_entropy(oracle(inputs), labels).backward()
        plain_optimizer.step()
    trainer = tiny.trainer(None, optimizer, callbacks=[callbacks.Freeze("bias", steps=4)])
    launches = []
    launch = fast_paths._launch
    monkeypatch.setattr(fast_paths, "_launch", lambda calls: launches.append(launch(calls)))
    trainer.fit(tiny.loader(), epochs=3)
    assert tiny.same(trainer.model, oracle)
    assert len(launches) == 7  # all but each parameter's first step


def test_an_optimizers_hooks_are_still_called():
    trainer = tiny.trainer(None, lambda model: torch.optim.Adam(model.parameters(), fused=True))
    calls = []
    trainer.optimizer.register_step_post_hook(lambda *_: calls.append(1))
    trainer.fit(tiny.loader(), epochs=2)
    assert len(calls) == 6


@pytest.mark.parametrize(
    ("owner", "name"), [(torch.optim.AdamW, "step"), (torch.Tensor, "backward"), (torch.autograd, "backward")]
)
def test_a_wrapper_around_torchs_own_function_is_called(monkeypatch, owner, name):
    trainer = tiny.trainer(None, lambda model: torch.optim.AdamW(model.parameters(), fused=True))
    usual = getattr(owner, name)
    calls = []

    @functools.wraps(usual)
    def wrapper(*arguments, **options):
        calls.append(1)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, name, wrapper)
    trainer.fit(tiny.loader(), epochs=2)
    assert len(calls) == 6


def test_tensorboard_reads_the_events_of_late_steps_and_huge_values():
    objective = lambda model, batch: model(batch[0]).double().sum() * 0 + 1e300  # noqa: E731
    tiny.trainer(objective=objective).fit(tiny.loader(), steps=130)
    events = EventAccumulator("run/tensorboard/train").Reload()
    assert [(event.step, event.value) for event in events.Scalars("step/lr")] == [
        (n + 1, np.float32(0.1)) for n in range(130)
    ]
    assert events.Scalars("step/loss")[-1].value > 1e38


@pytest.mark.parametrize("size", [0, 1, 70_000])
def test_a_permutation_is_the_order_of_splitmix64s_hashes(size):
    x = np.arange(size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(_seeding.derive_seeds((1, "a"))[3])
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    assert np.array_equal(_seeding.permutation(size, (1, "a")), np.argsort(x ^ (x >> np.uint64(31))))
