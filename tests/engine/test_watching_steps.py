"""What callbacks see of a step, and `trainer.log`."""

from pathlib import Path

import pytest
import torch
from support import processes, tiny
from torch.nn.functional import cross_entropy

import treadle
from treadle import callbacks
from treadle.errors import SettingError


class Watcher(callbacks.Callback):
    needs_outputs = True

    def on_batch(self, trainer):
        self._expected = trainer.model(trainer.batch[0]).detach()

    def on_gradients(self, trainer):
        if trainer.is_main:  # reading it on one rank must not hang
            trainer.log("early loss", trainer.loss)

    def on_step(self, trainer):
        assert torch.allclose(trainer.outputs, self._expected, atol=1e-6)
        assert not trainer.outputs.requires_grad
        trainer.log("seen loss", trainer.loss)
        trainer.log("rows", len(trainer.batch[1]))


def watched_run(micro_batch):
    def objective(model, batch):
        trainer.log("mean input", batch[0].mean())
        output = model(batch[0])
        return treadle.Result(cross_entropy(output, batch[1]), output, batch[1])

    trainer = tiny.trainer(objective=objective, callbacks=[Watcher()], micro_batch=micro_batch)
    trainer.fit(tiny.loader(14, 7), tiny.loader(), epochs=2)


@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, None), (1, 3), pytest.param(2, 3, marks=pytest.mark.slow)])
def test_callbacks_see_the_step_and_logged_values_are_the_whole_batchs(ranks, micro_batch):
    if ranks == 1:
        watched_run(micro_batch)
    else:
        processes.results_on(ranks, watched_run, micro_batch)
    assert tiny.logged(key="seen loss") == tiny.logged(key="early loss") == tiny.logged(key="loss")
    assert tiny.logged(key="rows") == [7 / ranks] * 4
    means = [inputs.mean().item() for inputs, _ in tiny.loader(14, 7)]
    assert tiny.logged(key="mean input") == pytest.approx(means * 2, abs=1e-6)


class Logger(callbacks.Callback):
    def on_step(self, trainer):
        if trainer.step % 2 == 0:
            trainer.log("bias", trainer.model.bias[:2])
            trainer.log("loss", 5)
            trainer.log("nan", float("nan"))

    def on_eval(self, trainer, scores):
        trainer.log("epoch", scores["epoch"])

    def on_end(self, trainer):
        trainer.log("end", True)


@pytest.mark.parametrize("crash_at", [2, 4, 6])
def test_logged_values_land_in_their_steps_line_and_survive_a_resume(crash_at):
    def run(folder, step=None):
        trainer = tiny.trainer(run_dir=folder, callbacks=[Logger(), tiny.At(step)], checkpoint_every=3)
        for values in trainer.fit_steps(tiny.loader(), epochs=2):
            trainer.log("from loop", values["step"])
        return trainer

    trainer = run("run")
    assert tiny.logged(key="epoch") == [None, None, 1, None, None, 2]
    assert tiny.logged(key="logs/loss") == [None, 5] * 3
    assert tiny.logged(key="from loop") == [1, 2, 3, 4, 5, 6]
    last = tiny.logged()[-1]
    assert [last["bias/0"], last["bias/1"]] == trainer.model.bias[:2].tolist()
    assert last["end"] == 1 and "nan" not in last
    with pytest.raises(tiny.Crashed):
        run("broken", crash_at)
    run("broken")
    assert tiny.result("broken") == tiny.result("run")


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda trainer: trainer.outputs, "needs_outputs"),
        (lambda trainer: trainer.log("note", "text"), "trainer.print"),
        (lambda trainer: trainer.log("image", torch.zeros(3, 3)), "add_picture"),
        (lambda trainer: trainer.log({"a": 1}, 1), "a name and a value"),
    ],
)
def test_what_cannot_be_shown_or_logged_is_refused(action, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer(callbacks=[tiny.At(1, action)], micro_batch=2).fit(tiny.loader(), epochs=1)


def test_print_takes_values_as_pythons_print_does():
    def show(trainer):
        trainer.print("step", trainer.step, None)
        trainer.print({"loss": 0.5})

    tiny.trainer(callbacks=[tiny.At(1, show)]).fit(tiny.loader(), epochs=1)
    log = Path("run/log.txt").read_text()
    assert " step 1 None\n" in log
    assert " {'loss': 0.5}\n" in log
