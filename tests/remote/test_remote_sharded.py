"""A sharded model whose run is in a store, on machines that share no disk."""

import os
from pathlib import Path

import pytest
import torch
from support import processes, sharded, stores, tiny
from support.photos import QUICK, class_folders, command_in_child
from support.stores import URL

import treadle
from treadle._checkpoint import frozen

pytestmark = pytest.mark.slow


def on_own_machine(name):
    stores.hurry()
    stores.on_machine(f"{name}-{os.environ['RANK']}")


def fit(folder, *hooks, **options):
    frozen.MIN_BYTES = 100
    frozen.OWN_FILE_BYTES = 200
    back_to_best = tiny.At(5, lambda trainer: trainer.load("best"))
    return sharded.fit(folder, frozen="blocks", callbacks=[back_to_best, *hooks], **options)


def job():
    weights = {"local": sharded.whole_weights(fit("local").model)}
    on_own_machine("a")
    with pytest.raises(tiny.Crashed):
        fit(URL, tiny.At(5), pin_every=3)
    on_own_machine("b")
    trainer = fit(URL, tiny.At(), pin_every=3)
    weights["resumed"] = sharded.whole_weights(trainer.model)
    on_own_machine("c")
    weights["branch"] = sharded.whole_weights(fit("branch", from_checkpoint=f"{URL}/checkpoints/step-0000000003").model)
    with torch.device("meta"):
        model = sharded.Network()
    treadle.Trainer(model, parallel="fsdp", device="cpu", init=[URL, "reset_parameters"], quiet=True)
    weights["initialised"] = sharded.whole_weights(model)
    trainer.load(URL)
    weights["loaded"] = sharded.whole_weights(trainer.model)
    return weights


def test_it_resumes_branches_and_loads_on_machines_with_empty_disks():
    weights = processes.results_on(2, job)[1]
    assert tiny.same(weights["resumed"], weights["local"])
    assert tiny.same(weights["branch"], weights["local"])
    best = treadle.load("local", sharded.Network())
    assert tiny.same(treadle.load(URL, sharded.Network()), best)
    assert tiny.same(weights["initialised"], best)
    assert tiny.same(weights["loaded"], best)
    assert any(name.startswith("frozen/") for name, _ in stores.stored_index().all_files())


def commands_on_own_machine():
    on_own_machine("a")
    train = "train", "classify", "data", *QUICK, "steps_per_epoch=1", "device=cpu", "parallel=fsdp"
    find_rate = "rate", "classify", f"from_checkpoint={URL}", "--steps", "10"
    for arguments in [(*train, "--out", "local"), (*train, "--out", URL), find_rate]:
        with pytest.raises(SystemExit) as ending:
            command_in_child(*arguments)
        assert not ending.value.code


def test_the_command_scores_it_and_starts_from_it():
    class_folders("data")
    processes.results_on(2, commands_on_own_machine)
    assert (stores.ROOT / "scores.json").read_text() == Path("local/scores.json").read_text()
