"""Frozen tensors are stored once in a run, and a run's weights export as one ordinary file."""

import itertools
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import processes, tiny
from support.tiny import At, Crashed
from torch import nn
from torch.nn.functional import cross_entropy

import treadle
from treadle import callbacks
from treadle._checkpoint import frozen
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.frozen import PartlyFrozen
from treadle._checkpoint.pins import pin_checkpoint
from treadle._checkpoint.sources import find_checkpoint, read_part, read_weights
from treadle._checkpoint.store import CheckpointStore
from treadle._distributed.world import World
from treadle._run.inventory import Inventory
from treadle.errors import NonFiniteError, RunError, SettingError, TreadleWarning

TINY_LIMITS = {"MIN_BYTES": 100, "OWN_FILE_BYTES": 200}


@pytest.fixture
def tiny_limits(monkeypatch):
    for name, value in TINY_LIMITS.items():
        monkeypatch.setattr(frozen, name, value)


def adapted():
    """Its frozen tensors fill three files: two weights, and the biases together."""
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 8), nn.Dropout(0.2), nn.Linear(8, 3))
    model[:2].requires_grad_(False)
    return model


def fit(folder="run", *hooks, epochs=2, **options):
    trainer = tiny.trainer(adapted(), run_dir=folder, callbacks=hooks, **{"ema": 0.9, "checkpoint_every": 1, **options})
    trainer.fit(tiny.loader(8), tiny.loader(4), epochs=epochs)
    return trainer


def frozen_files(folder="run"):
    return {path.name: path.read_bytes() for path in Path(folder, "frozen").iterdir()}


def named_by_manifests(folder="run"):
    manifests = [json.loads((path / "manifest.json").read_text()) for path in tiny.checkpoints(folder)]
    lists = [hashes for manifest in manifests for hashes in manifest.get("frozen", {}).values()]
    return {f"{sha256}.safetensors" for hashes in lists for sha256 in hashes}


class Teacher(callbacks.Callback):
    """Changes a frozen tensor at each step, in a way that leaves its version counter as it is."""

    def on_step(self, trainer):
        trainer.model[0].weight.data.mul_(0.9)


def test_checkpoints_the_ema_and_the_best_weights_share_one_copy(tiny_limits):
    trainer = fit()
    assert Path("run/treadle-files.txt").read_text().count("wrote frozen/") == len(frozen_files()) == 3
    last = tiny.checkpoints("run")[-1]
    files = [last / "model-trainable.safetensors", last / "ema-trainable.safetensors", *Path("run/weights").iterdir()]
    assert all("-trainable" in path.name and load_file(path).keys() == {"3.weight", "3.bias"} for path in files)
    assert not (last / "model.safetensors").exists()
    assert tiny.same(read_weights("last", Path("run")), trainer.model)


def test_every_way_to_load_gives_what_a_run_of_whole_files_gives(tiny_limits, monkeypatch):
    fit("run", Teacher())
    monkeypatch.setattr(frozen, "MIN_BYTES", math.inf)
    fit("whole", Teacher())
    last = tiny.checkpoints("whole")[-1]
    (best,) = find_checkpoint("run").manifest["weights"]
    expected = {
        "last": last / "model.safetensors",
        "ema": last / "ema.safetensors",
        "best": Path("whole/weights", best.replace("-trainable", "")),
        f"run/weights/{best}": Path("whole/weights", best.replace("-trainable", "")),
        f"run/checkpoints/{last.name}/model-trainable.safetensors": last / "model.safetensors",
    }
    for source, file in expected.items():
        assert tiny.same(treadle.load("run", adapted(), weights=source), load_file(file))


@pytest.mark.parametrize(
    ("frozen_width", "trained_width", "name"),
    [(999, 1, "model"), (1000, 3001, "model"), (1000, 3000, "model-trainable")],
)
def test_a_small_frozen_part_stays_in_the_plain_file(frozen_width, trained_width, name):
    weights = {"base": torch.zeros(1000, frozen_width), "head": torch.zeros(1000, trained_width)}
    writer = new_writer()
    save(writer, 0, weights, ["base"])
    assert list(find_checkpoint("run").manifest["files"]) == [f"{name}.safetensors"]


def new_writer(folder="run"):
    Inventory(Path(folder)).create()
    return AsyncCheckpointWriter(CheckpointStore(Path(folder)), World(), {})


def save(writer, step, weights, frozen_names=None):
    model = PartlyFrozen(weights, frozen_names or weights)
    writer.save_checkpoint(step, {"model": model}, {"best": {}, "logs": {}}, lambda: None)
    writer.wait()


def raw_bytes(weights):
    return {name: (value.dtype, value.shape, repr(value.tolist())) for name, value in weights.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_change_of_a_frozen_tensor_is_missed(tiny_limits, monkeypatch, device):
    monkeypatch.setattr(frozen, "_CPU_PIECE_BYTES", 50)
    monkeypatch.setattr(frozen, "_DEVICE_PIECE_BYTES", 50)
    weights = {
        "plain": torch.zeros(64),
        "strided": torch.zeros(8, 8).T,
        "unaligned": torch.zeros(65)[1:],
        "odd": torch.zeros(201, dtype=torch.bool),
        "half": torch.zeros(3, dtype=torch.bfloat16),
        "scalar": torch.tensor(0.0),
        "empty": torch.zeros(0, 2),
        "mask": torch.full([2], math.nan),
    }
    weights = {name: value.to(device) for name, value in weights.items()}
    weights["tied"] = weights["plain"]
    changes = [
        lambda: None,
        lambda: weights["plain"][-1].neg_(),  # only the sign of a zero
        lambda: weights["strided"].data[0, 1].add_(1),
        lambda: weights["unaligned"][-1].add_(1),
        lambda: weights["odd"][-1].logical_not_(),
        lambda: weights["half"][-1].add_(1),
        lambda: weights["scalar"].add_(1),
        lambda: weights.update(strided=weights["strided"].T),
        lambda: weights.update(unaligned=weights["unaligned"].view(2, 32)),
        lambda: weights.update(unaligned=weights["unaligned"].view(torch.int32)),
    ]
    writer = new_writer()
    for step, change in enumerate(changes):
        change()
        save(writer, step, weights)
        assert raw_bytes(read_part(find_checkpoint("run"), "model")) == raw_bytes(weights)
        assert frozen_files().keys() == named_by_manifests()


def test_a_write_after_the_save_has_returned_does_not_reach_it(tiny_limits):
    weights = {"w": torch.zeros(64)}
    writer = new_writer()
    writer.save_checkpoint(0, {"model": PartlyFrozen(weights, ["w"])}, {"best": {}, "logs": {}}, weights["w"].neg_)
    writer.wait()
    assert not read_part(find_checkpoint("run"), "model")["w"].signbit().any()


def test_a_frozen_tensor_that_is_no_longer_finite_is_not_saved(tiny_limits):
    writer = new_writer()
    save(writer, 0, {"w": torch.zeros(64)})
    with pytest.raises(NonFiniteError, match="model's w is not finite"):
        save(writer, 1, {"w": torch.full([64], math.inf)})
    assert len(frozen_files()) == 1


class Eventful(Teacher):
    """Unfreezes a layer, freezes it again, and loads earlier weights."""

    def on_batch(self, trainer):
        trainer.model[1].requires_grad_(trainer.step == 1)

    def on_step(self, trainer):
        super().on_step(trainer)
        if trainer.step == 1:
            trainer.keep_weights("early")
        if trainer.step == 3:
            trainer.load("early")


@pytest.mark.slow
def test_a_resumed_run_writes_the_bytes_of_the_unbroken_one(tiny_limits):
    fit("whole", Eventful(), At(), checkpoint_every="1h")
    for step in (2, 3, 4):
        with pytest.raises(Crashed):
            fit(f"run{step}", Eventful(), At(step))
        fit(f"run{step}", Eventful(), At())
        assert tiny.result(f"run{step}") == tiny.result("whole")
        assert frozen_files(f"run{step}").keys() == named_by_manifests(f"run{step}")


class Keeper(Teacher):
    def on_step(self, trainer):
        super().on_step(trainer)
        trainer.keep_weights("latest")


def killed_at_file_operation(folder, number):
    """From step 3 on, count each file that is renamed or deleted."""
    vars(frozen).update(TINY_LIMITS)
    count = itertools.count()

    def kill_if_due(event, arguments):
        path = Path(str(arguments[0])) if event in ("os.rename", "os.remove", "shutil.rmtree") else Path()
        if path.parent.name in ("frozen", "weights", "checkpoints") and path.exists() and next(count) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def start_counting(trainer):
        trainer._session.checkpoint_writer.wait()
        sys.addaudithook(kill_if_due)

    fit(folder, At(3, start_counting), Keeper())


@pytest.mark.slow
def test_a_kill_at_any_stage_of_a_save_loses_nothing(tiny_limits):
    fit("whole", At(), Keeper())
    for number in itertools.count():
        folder = f"run{number}"
        if (code := processes.call(killed_at_file_operation, folder, number)) == 0:
            break
        assert code == -signal.SIGKILL
        for checkpoint in tiny.checkpoints(folder):
            read_weights(checkpoint, None)
        read_weights("latest", Path(folder))
        fit(folder, At(), Keeper())
        assert tiny.result(folder) == tiny.result("whole")
        assert not list(Path(folder).rglob("*.partial"))
    assert number > 8  # a frozen file, weights and a checkpoint each come, and older ones go


def test_old_frozen_files_go_and_those_of_a_pinned_checkpoint_or_of_the_user_stay(tiny_limits):
    writer = new_writer()
    save(writer, 0, {"w": torch.zeros(64)})
    pinned = pin_checkpoint("run")
    mine = Path("run/frozen", "0" * 64 + ".safetensors")
    mine.touch()
    for step in range(1, 5):
        save(writer, step, {"w": torch.full([64], float(step))})
    assert len(frozen_files()) == 4
    assert frozen_files().keys() == named_by_manifests() | {mine.name}
    assert not read_weights(pinned, None)["w"].any()


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("junk")])
def test_a_live_run_repairs_a_frozen_file(tiny_limits, damage):
    writer = new_writer()
    save(writer, 0, {"w": torch.ones(64)})
    damage(next(Path("run/frozen").iterdir()))
    save(writer, 1, {"w": torch.ones(64)})
    assert all(read_weights(path, None)["w"].all() for path in tiny.checkpoints("run"))


def test_damage_falls_back_where_it_can_and_else_names_a_remedy_that_works(tiny_limits):
    fit("whole", Teacher(), At())
    with pytest.raises(Crashed):
        fit("run", Teacher(), At(4))
    older, newer = (
        set(find_checkpoint(path).manifest["frozen"]["model-trainable.safetensors"]) for path in tiny.checkpoints("run")
    )
    shared = Path("frozen", f"{min(older & newer)}.safetensors")
    for path in (shared, f"frozen/{min(newer - older)}.safetensors"):
        Path("run", path).write_text("junk")
    with pytest.warns(TreadleWarning), pytest.raises(RunError, match=rf"{shared.name} is damaged.*same script"):
        fit("run", Teacher(), At())
    shutil.copy("whole" / shared, "run" / shared)
    with pytest.warns(TreadleWarning, match="Falling back"):
        fit("run", Teacher(), At())
    assert tiny.record()["attempts"][-1]["from_step"] == 2
    assert tiny.result("run") == tiny.result("whole")


def test_a_checkpoint_that_was_copied_away_says_what_it_needs(tiny_limits):
    trainer = fit(epochs=1)
    copy = shutil.copytree(tiny.checkpoints("run")[-1], Path("a/b/copy"))
    for source in (copy, copy / "model-trainable.safetensors"):
        with pytest.raises(RunError, match="copy that run's folder frozen next to it"):
            read_weights(source, None)
    shutil.copytree("run/frozen", "a/b/frozen")
    assert tiny.same(read_weights(copy, None), trainer.model)


def test_a_branch_adopts_the_frozen_files_of_its_parents_weights(tiny_limits):
    fit("parent", Teacher(), epochs=1)
    best = read_weights("best", Path("parent"))
    writer = new_writer()
    assert writer.adopt_weights(find_checkpoint("parent"), ["best"]) == ["best"]
    shutil.rmtree("parent")
    writer.save_weights_index(2, {"best": {}})
    writer.wait()
    assert tiny.same(read_weights("best", Path("run")), best)
    CheckpointStore(Path("run")).clear_after(None)
    assert not frozen_files()


class Distillation(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 3)).requires_grad_(False)

    def forward(self, model, batch):
        return cross_entropy(model(batch[0]), self.teacher(batch[0]).softmax(1))


def test_a_teacher_in_the_objective_is_stored_once_and_resumes(tiny_limits):
    def distil(folder, epochs):
        tiny.trainer(tiny.linear(), objective=Distillation(), run_dir=folder).fit(tiny.loader(), epochs=epochs)

    distil("run", 1)
    distil("run", 2)
    distil("whole", 2)
    last = tiny.checkpoints("run")[-1]
    assert not any("teacher" in name for name in load_file(last / "state.safetensors"))
    assert (last / "model.safetensors").read_bytes() == tiny.result("whole")["model.safetensors"]
    assert frozen_files() == frozen_files("whole")


def sharded(folder, epochs):
    vars(frozen).update(TINY_LIMITS)
    fit(folder, Teacher(), epochs=epochs, parallel="fsdp")


def sharded_twice():
    sharded("whole", 2)
    sharded("run", 1)
    sharded("run", 2)


@pytest.mark.slow
def test_a_sharded_model_stores_its_frozen_tensors_once():
    processes.results_on(2, sharded_twice)
    expected = adapted()[0].weight
    for _ in range(4):
        expected = expected * 0.9
    weights = read_weights("last", Path("run"))
    assert torch.equal(weights["0.weight"], expected)
    assert tiny.same(weights, read_weights("last", Path("whole")))
    assert Path("run/treadle-files.txt").read_text().count("wrote frozen/") == 2 * (3 + 4)  # by rank


def test_the_command_exports_a_scripts_run_as_one_file(tiny_limits, run, refused):
    trainer = fit()
    assert "best weights (epoch" in run("export", "run", "--out", "out.safetensors")
    assert tiny.same(load_file("out.safetensors"), treadle.load("run", adapted()))
    run("export", "run", "--out", "out.safetensors", "--weights", "ema")
    assert tiny.same(load_file("out.safetensors"), treadle.load("run", adapted(), weights="ema"))
    run("export", str(tiny.checkpoints("run")[-1]), "--out", "out.safetensors")
    assert tiny.same(load_file("out.safetensors"), trainer.model)
    Path("mine.safetensors").write_text("mine")
    assert "would overwrite" in refused("export", "run", "--out", "mine.safetensors")
    assert "Did you mean 'best'" in refused("export", "run", "--out", "out.safetensors", "--weights", "bset")
    assert "use --weights" in refused("export", "run", "--out", "out.safetensors", "weights=ema")
    assert "no such folder" in refused("export", "nowhere", "--out", "out.safetensors")


def test_an_exported_file_has_tied_weights_under_all_their_names():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    tiny.trainer(model).fit(tiny.loader(), epochs=1)
    treadle.export_weights("run", "out.safetensors", weights="last")
    assert tiny.same(load_file("out.safetensors"), model)
    with pytest.raises(SettingError, match=r"must be a \.safetensors file"):
        treadle.export_weights("run", "out.pt")


def test_what_freeze_holds_is_stored_once_from_step_0_on(tiny_limits):
    trainer = tiny.trainer(adapted().requires_grad_(), callbacks=[callbacks.Freeze("0", "1")])
    trainer.fit(tiny.loader(8), epochs=1)
    assert [(path / "model-trainable.safetensors").exists() for path in tiny.checkpoints("run")] == [True, True]


class FreezeLater(callbacks.Callback):
    def on_batch(self, trainer):
        trainer.model[:2].requires_grad_(False)


def test_missing_frozen_files_never_lead_back_to_the_untrained_checkpoint(tiny_limits):
    tiny.trainer(adapted().requires_grad_(), callbacks=[FreezeLater()]).fit(tiny.loader(8), epochs=1)
    Path("run/frozen").rename("elsewhere")
    with pytest.warns(TreadleWarning), pytest.raises(RunError, match="No checkpoint"):
        treadle.load("run", adapted())
