"""Kept weights and the EMA restore all of a model's trained state."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.stateful_models import Remembering, quantization_aware_model
from support.tiny import At
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import callbacks
from treadle.errors import SettingError


def scaled_loaders():
    """Training pulls the outputs past what validation wants, so the best weights are early ones."""
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))
    return [DataLoader(TensorDataset(x, factor * x[:, :3]), 8) for factor in (5, 1)]


def with_parts_outside(trains=True, **options):
    model = tiny.linear()
    scale = nn.Parameter(torch.ones(()))
    head = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1))
    optimizer = torch.optim.Adam([*model.parameters(), scale, *head.parameters()], 0.05)
    if not trains:
        head.eval()

    def objective(model, batch):
        return mse_loss(head(model(batch[0])) * scale, batch[1])

    return tiny.trainer(model, optimizer if trains else None, objective=objective, ema=0.8, **options)


@pytest.mark.parametrize("trains", [True, False])
def test_kept_weights_hold_what_is_trained_outside_the_model(trains):
    train, val = scaled_loaders()
    history = with_parts_outside(monitor=["val/loss", "val_ema/loss"]).fit(train, val, epochs=8)
    expected = {
        "best": min(row["val/loss"] for row in history),
        "best:val_ema/loss": min(row["val_ema/loss"] for row in history),
        "last": history[-1]["val/loss"],
        "ema": history[-1]["val_ema/loss"],
    }
    assert len(set(expected.values())) == 4
    for label, loss in expected.items():
        trainer = with_parts_outside(trains)
        trainer.load(label)
        assert trainer.evaluate(val)["loss"] == pytest.approx(loss, rel=1e-6)
    tiny.linear().load_state_dict(load_file(tiny.checkpoints("run")[-1] / "model.safetensors"))


def test_kept_weights_hold_buffers_of_any_shape_and_the_models_attributes():
    train, val = scaled_loaders()
    treadle.seed(0)
    trainer = tiny.trainer(Remembering(), loss=mse_loss, callbacks=[callbacks.KeepWeights(every=1)])
    history = trainer.fit(train, val, steps=8, validate_every=4)
    for epoch in (1, 2, 1):
        trainer.load(f"epoch-{epoch}")
        assert trainer.evaluate(val)["loss"] == history[epoch - 1]["val/loss"]
    model = treadle.load("run", Remembering(), weights="epoch-1")
    assert tiny.trainer(model, None, loss=mse_loss).evaluate(val)["loss"] == history[0]["val/loss"]


def test_a_quantization_aware_models_weights_load_into_a_new_one():
    trainer = tiny.trainer(quantization_aware_model(), ema=0.9)
    trainer.fit(tiny.loader(), epochs=1)
    assert tiny.same(treadle.load("run", quantization_aware_model()), trainer.model)


def test_weights_are_kept_as_they_are_at_the_call():
    def keep_three(trainer):
        trainer.keep_weights("unchanged")
        for value in (7, 8):
            trainer.model.bias.data.fill_(value)
            trainer.keep_weights(f"bias {value}")

    trainer = tiny.trainer(callbacks=[At(6, keep_three, "on_end")])
    history = trainer.fit(tiny.loader(), tiny.loader(), epochs=2)
    for value in (7, 8):
        trainer.load(f"bias {value}")
        assert trainer.model.bias.tolist() == [value] * 3
    trainer.load("best")
    assert trainer.evaluate(tiny.loader())["loss"] == history[-1]["val/loss"]
    assert len([name for name in tiny.result("run") if name.startswith("step-0000000006")]) == 3


def peek_by_loading(trainer):
    trainer.load("ema")
    return trainer.evaluate(tiny.loader())["loss"]


def peek_by_context(trainer):
    with trainer.averaged():
        return trainer.evaluate(tiny.loader())["loss"]


def peek_and_go_back(trainer):
    loss = peek_by_loading(trainer)
    trainer.load("best")
    trainer.load("last")
    return loss


@pytest.mark.slow
@pytest.mark.parametrize("peek", [peek_by_loading, peek_by_context, peek_and_go_back])
@pytest.mark.parametrize("hook", ["on_step", "on_eval", "loop"])
def test_a_hook_sees_the_live_average_and_training_goes_on_from_its_own_weights(peek, hook):
    undisturbed = tiny.trainer(tiny.network(), ema=0.9, run_dir="whole")
    seen = []
    history = undisturbed.fit(tiny.loader(), tiny.loader(), epochs=3)
    trainer = tiny.trainer(tiny.network(), ema=0.9, callbacks=[At(6, lambda run: seen.append(peek(run)), hook)])
    for values in trainer.fit_steps(tiny.loader(), tiny.loader(), epochs=3):
        if (hook, values["step"]) == ("loop", 6):
            seen.append(peek(trainer))
    assert seen == [history[1]["val_ema/loss"]]
    assert trainer.history == history
    assert tiny.same(trainer.model, undisturbed.model)
    assert peek_by_context(trainer) == history[2]["val_ema/loss"]


def test_going_back_to_a_checkpoint_of_any_step_is_refused_within_a_fit():
    with pytest.raises(SettingError, match="keep_weights"):
        tiny.trainer(callbacks=[At(2, lambda run: run.load("last"))]).fit(tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match=r"ema=0\.999"), tiny.trainer().averaged():
        pass


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_the_average_of_a_spectrally_normalised_layer_has_norm_one(norm):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), norm(nn.Linear(16, 16)), nn.Tanh(), nn.Linear(16, 3))
    trainer = tiny.trainer(model, lambda model: torch.optim.Adam(model.parameters(), 0.1), ema=0.99)
    last = trainer.fit(tiny.loader(), tiny.loader(), epochs=10)[-1]
    trainer.load("ema")
    assert trainer.evaluate(tiny.loader())["loss"] == last["val_ema/loss"]
    assert torch.linalg.matrix_norm(model.eval()[1].weight, 2).item() == pytest.approx(1, abs=0.02)


def test_the_average_covers_what_is_trained_and_copies_the_rest():
    model = tiny.network()
    values = []
    model.register_buffer("mask", torch.ones(3))
    model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    model[0].requires_grad_(False)

    def objective(model, batch):
        return cross_entropy(model(batch[0]) * model.mask, batch[1]) + model.phase.abs().sum()

    change = At(2, lambda run: (model.mask[:1].zero_(), model[0].requires_grad_(True)))
    trainer = tiny.trainer(model, objective=objective, ema=0.5, callbacks=[change])
    values = [tiny.weights(model) for _ in trainer.fit_steps(tiny.loader(), steps=5)]
    shares = [0.5 ** (5 - step) for step in range(1, 6)]
    trainer.load("ema")
    for name, averaged in model.state_dict().items():
        mean = sum(share * snapshot[name] for share, snapshot in zip(shares, values, strict=True)) / sum(shares)
        torch.testing.assert_close(averaged, values[-1][name] if name in ("mask", "1.num_batches_tracked") else mean)


class Probe(callbacks.Callback):
    def row_values(self, trainer):
        return {"val/knn": -abs(trainer.epoch - 2)} if trainer.epoch > 1 else {}


def test_a_callbacks_value_can_be_monitored():
    hooks = [Probe(), callbacks.EarlyStop("val/knn", patience=1)]
    trainer = tiny.trainer(callbacks=hooks, monitor={"val/knn": "max"})
    history = trainer.fit(tiny.loader(), tiny.loader(), epochs=9)
    assert len(history) == 3
    trainer.load("best")
    assert trainer.evaluate(tiny.loader())["loss"] == history[1]["val/loss"]


def test_a_misspelt_value_of_a_callback_is_refused_at_its_first_row():
    trainer = tiny.trainer(callbacks=[Probe()], monitor={"val/kn": "max"})
    with pytest.raises(SettingError, match="Did you mean 'val/knn'"):
        trainer.fit(tiny.loader(), tiny.loader(), epochs=9)
    assert trainer.epoch == 2


def test_a_bare_file_of_weights_changes_nothing_else():
    treadle.seed(0)
    model = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3)))
    teacher = tiny.linear().requires_grad_(False)
    objective = lambda model, batch: mse_loss(model(batch[0]), teacher(batch[0]))  # noqa: E731
    trainer = tiny.trainer(model, objective=objective, callbacks=[At(1, lambda run: teacher.bias.fill_(7))])
    trainer.fit(tiny.loader(), epochs=1)
    trained = tiny.weights(model)
    save_file(trained, "mine.safetensors")
    trainer.load("mine.safetensors")
    assert tiny.same(model, trained)
    assert teacher.bias.tolist() == [7] * 3


def test_loading_leaves_the_scripts_logs_options_and_later_edits_alone():
    model = tiny.network()
    losses = []
    options = SimpleNamespace(weight=1.0, epoch=0)

    def objective(model, batch):
        losses.append(len(losses))
        return options.weight * cross_entropy(model(batch[0]), batch[1])

    keep = At(1, lambda run: (setattr(model[3], "p", 0.2), run.keep_weights("early")))
    trainer = tiny.trainer(model, objective=objective, callbacks=[keep])
    for row in trainer.fit_epochs(tiny.loader(), epochs=2):
        options.epoch = row["epoch"]
    model[3].p = 0.5
    logged = len(losses)
    trainer.load("early")
    assert (len(losses), options.epoch, model[3].p) == (logged, 2, 0.5)
    assert treadle.load("run", tiny.network(), weights="early")[3].p == 0.2


def test_there_is_no_live_average_before_a_fit():
    with pytest.raises(SettingError, match=r"load\('ema'\)"), tiny.trainer(ema=0.9).averaged():
        pass
