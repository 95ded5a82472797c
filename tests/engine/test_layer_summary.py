"""`trainer.summary`: its numbers against a count by hand, and that it leaves no trace."""

import random

import pytest
import torch
from support import processes, tiny
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from treadle._engine.diagnostics.layer_summary import Layer
from treadle.errors import DataError, SettingError


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 6).requires_grad_(False)
        self.blocks = nn.ModuleList([nn.Sequential(nn.Linear(6, 6), nn.ReLU())])
        self.twin = nn.Linear(6, 6)
        self.twin.weight = self.blocks[0][0].weight
        self.head = nn.Parameter(torch.ones(6, 3))
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        block = self.blocks[0]
        return self.twin(block(block(self.stem(x)))) @ self.head


TIED_LAYERS = {
    "stem": Layer("Linear", 30, 0, 0, [(4, 6)], 2 * 4 * 6),
    "blocks": Layer("ModuleList", 42, 42, 0, [], 2 * 2 * 6 * 6),
    "blocks.0": Layer("Sequential", 42, 42, 0, [(4, 6)], 2 * 2 * 6 * 6),
    "twin": Layer("Linear", 6, 6, 36, [(4, 6)], 2 * 6 * 6),
    "unused": Layer("Linear", 2, 2, 0, [], 0),
}


def test_the_numbers_are_those_counted_by_hand(capsys):
    summary = tiny.trainer(Tied(), quiet=False).summary(tiny.loader())
    assert summary.layers == TIED_LAYERS
    assert summary.total == Layer("Tied", 98, 68, 0, [(4, 3)], 48 + 144 + 72 + 2 * 6 * 3)
    assert capsys.readouterr().out == f"{summary}\n"
    rows = [" ".join(line.split()) for line in str(summary).splitlines()]
    assert "twin Linear 6 (+36 shared) 6 [4, 6] 72" in rows
    assert rows[-1] == "total Tied 98 68 [4, 3] 300"


def test_without_data_it_has_the_parameters_down_to_a_depth():
    trainer = tiny.trainer(Tied(), None)
    assert list(trainer.summary(depth=1).layers) == ["stem", "blocks", "twin", "unused"]
    assert trainer.summary(depth=None).layers["blocks.0.0"] == Layer("Linear", 42, 42)
    assert "FLOPs" not in str(trainer.summary())


def test_an_objective_runs_the_model_but_its_own_work_is_not_counted():
    teacher = nn.Linear(4, 3)
    trainer = tiny.trainer(
        objective=lambda model, batch: cross_entropy(model(batch[0][:, None])[:, 0], teacher(batch[0]))
    )
    total = trainer.summary(tiny.loader()).total
    assert (total.output_shapes, total.flops) == ([(4, 1, 3)], 24)
    assert trainer.summary(tiny.loader(), forward=lambda model, batch: model(batch[0])).total.output_shapes == [(4, 3)]


def test_it_changes_nothing_before_or_during_a_run():
    def run(folder, look):
        calls = 0

        def objective(model, batch):
            nonlocal calls
            calls += 1
            model.calls += 1
            model[1].running_mean += random.random()
            return cross_entropy(model(batch[0].mul_(2)), batch[1]) / (calls + model.calls)

        model = tiny.network()
        model.calls = 0
        train = DataLoader(tiny.Noisy(12), 4, shuffle=True)
        at = tiny.At(2, lambda trainer: look(trainer, train), "on_gradients")
        trainer = tiny.trainer(model, run_dir=folder, objective=objective, callbacks=[at])
        look(trainer, train)
        draws = (torch.rand(1).item(), random.random())
        return draws, trainer.fit(train, epochs=1), tiny.weights(model)

    *looked, weights = run("looked", lambda trainer, train: trainer.summary(train))
    *plain, plain_weights = run("plain", lambda trainer, train: None)
    assert looked == plain
    assert tiny.same(weights, plain_weights)


def test_bad_arguments_are_refused():
    trainer = tiny.trainer()
    with pytest.raises(SettingError, match="would use up a batch"):
        trainer.summary(iter(tiny.loader()))
    with pytest.raises(DataError):
        trainer.summary([])
    with pytest.raises(SettingError, match="depth=-1"):
        trainer.summary(depth=-1)


def summary_then_fit(parallel):
    torch.manual_seed(0)
    trainer = tiny.trainer(Tied(), parallel=parallel)
    summary = trainer.summary(tiny.loader()) if trainer.is_main or parallel == "fsdp" else None
    trainer.fit(tiny.loader(), epochs=1)
    return summary


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_give_the_same_table(parallel):
    assert processes.results_on(2, summary_then_fit, parallel)[0].layers == TIED_LAYERS


@pytest.mark.slow
def test_the_command_lists_a_recipes_layers(run):
    lines = run("summary", "classify", "digits", "--depth", "1").splitlines()
    assert lines[-1].split()[0] == "total"
    assert ", 10]" in lines[-1]
