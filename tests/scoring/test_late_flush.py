"""On a GPU, steps are read from a copy some steps later. That changes no log, no checkpoint and no error."""

from pathlib import Path

import pytest
import torch
from support import tiny
from support.processes import on_ranks
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from treadle import Result, callbacks
from treadle._engine.conditions import Conditions
from treadle._scoring.host_copy import HostCopy
from treadle.errors import NonFiniteError

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def flush_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Conditions, "is_on_cpu", property(lambda _: False))


def with_all_kinds_of_values(model, batch):
    output = model(batch[0])
    losses = cross_entropy(output, batch[1], reduction="none")
    terms = {"fit": losses.mean(), "size": output.square().mean() / 100}
    logs = {"mean": output.mean(0), "corner": output[:2, :2], "right": (output.argmax(1) == batch[1]).sum()}
    return Result(terms, output, batch[1], weight=(batch[1] >= 0).sum(), logs=logs, per_sample=losses)


class LogsTheBias(callbacks.Callback):
    def on_step(self, trainer):
        if trainer.step % 3:
            trainer.log("bias", next(reversed(list(trainer.model.parameters()))))


def fit(folder, *more_callbacks, data=None, **options):
    options = {"objective": with_all_kinds_of_values, "clip": 1.0, "checkpoint_every": 33, **options}
    trainer = tiny.trainer(run_dir=folder, callbacks=[LogsTheBias(), *more_callbacks], **options)
    trainer.fit(DataLoader(data or tiny.points(4 * 45), 4), epochs=2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_host_copy_gives_each_tensors_values_as_they_were(device):
    tensors = [torch.tensor(0.1), torch.tensor(2**60 + 1), torch.tensor([1.5, -2.0]), torch.tensor(True)]
    tensors += [torch.tensor(0.3), torch.tensor(0.1, dtype=torch.float64), torch.tensor(0.1, dtype=torch.bfloat16)]
    expected = [tensor.tolist() for tensor in tensors]
    tensors = [tensors[0], *(tensor.to(device) for tensor in tensors[1:])]
    copy = HostCopy(tensors)
    for tensor in tensors:
        tensor.zero_()
    assert [copy.read(tensor) for tensor in tensors] == expected


@pytest.mark.parametrize("micro_batch", [None, 2])
def test_a_late_flush_gives_the_same_bytes_also_after_a_crash(monkeypatch, micro_batch):
    fit("at once", tiny.At(), micro_batch=micro_batch)
    flush_as_on_a_gpu(monkeypatch)
    reads = []
    read = HostCopy.read
    monkeypatch.setattr(HostCopy, "read", lambda copy, tensor: reads.append(1) or read(copy, tensor))
    with pytest.raises(tiny.Crashed):
        fit("late", tiny.At(61), micro_batch=micro_batch)
    assert tiny.logged("late") == tiny.logged("at once")[:61]
    fit("late", tiny.At(), micro_batch=micro_batch)
    assert reads
    assert tiny.result("late") == tiny.result("at once")
    assert Path("late/hardest.json").read_bytes() == Path("at once/hardest.json").read_bytes()


@pytest.mark.parametrize(("step", "found_at"), [(1, 20), (10, 20), (11, 30), (24, 33)])
def test_a_late_nan_is_named_and_nothing_after_it_is_logged_or_saved(monkeypatch, step, found_at):
    flush_as_on_a_gpu(monkeypatch)
    data = tiny.points(4 * 45)
    data.tensors[0][4 * step - 1] = torch.nan
    with pytest.raises(NonFiniteError, match=rf"(?s)At step {step} the loss term 'fit' is nan.*it: {4 * step - 1}\."):
        fit("run", data=data)
    assert tiny.logged(key="step") == list(range(1, step))
    assert tiny.record()["step"] == found_at
    assert [int(path.name.removeprefix("step-")) for path in tiny.checkpoints("run")] == [0]


def _fit_late_and_step_by_step():
    for folder, checkpoint_every in [("late", 33), ("step by step", 1)]:  # a save flushes all steps
        trainer = tiny.trainer(
            objective=with_all_kinds_of_values,
            callbacks=[LogsTheBias()],
            run_dir=folder,
            checkpoint_every=checkpoint_every,
        )
        trainer.fit(tiny.loader(4 * 45), epochs=1)


@pytest.mark.slow
def test_several_processes_flush_late_to_the_same_bytes():
    assert on_ranks(2, _fit_late_and_step_by_step)[0] == [0, 0]
    assert tiny.logged("late", "step") == list(range(1, 46))
    assert tiny.result("late") == tiny.result("step by step")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_no_step_waits_for_the_gpu_and_the_log_is_that_of_a_loop_that_waits(precision):
    def trainer(folder, *more_callbacks):
        return tiny.trainer(
            None,
            lambda model: torch.optim.AdamW(model.parameters(), fused=True),
            objective=with_all_kinds_of_values,
            callbacks=[LogsTheBias(), *more_callbacks],
            run_dir=folder,
            device="cuda",
            precision=precision,
        )

    strict = tiny.At(5, lambda _: torch.cuda.set_sync_debug_mode("error"))
    lax = tiny.At(65, lambda _: torch.cuda.set_sync_debug_mode("default"))
    try:
        trainer("late", strict, lax).fit(tiny.loader(4 * 70), epochs=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(list(trainer("waiting").fit_steps(tiny.loader(4 * 70), epochs=1))) == 70
    assert tiny.logged("late") == tiny.logged("waiting")
