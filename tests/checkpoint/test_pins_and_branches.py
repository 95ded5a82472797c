"""Pinned checkpoints, the weights of a run without checkpoints, and what a branch takes from its parent."""

import shutil
from pathlib import Path

import pytest
import torch
from support import processes, tiny

import treadle
from treadle._checkpoint import store
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.pins import pin_checkpoint, unpin_checkpoint
from treadle._checkpoint.sources import find_checkpoint, read_part, read_weights, read_weights_and_extras
from treadle._commands.best_weights import describe_weights
from treadle._distributed.world import World
from treadle._run.inventory import Inventory
from treadle.errors import NonFiniteError, RunError, SettingError

FIELDS = {"epoch": 1, "best": {"val/loss": {"epoch": 1}}, "logs": {}}


def new_writer(folder="run"):
    Inventory(Path(folder)).create()
    return AsyncCheckpointWriter(store.CheckpointStore(Path(folder)), World(), {})


def weights_of(step):
    return {"w": torch.tensor(float(step))}


def save(writer, *steps, pinned=False):
    for step in steps:
        writer.save_weights(["best"], step, weights_of(step), part="model")
        writer.save_checkpoint(step, {"model": weights_of(step)}, FIELDS, lambda: None, pinned=pinned)
    writer.wait()


def steps_in(folder):
    return [int(path.name[5:15]) for path in sorted(Path(folder).glob("step-*"))]


def test_a_pinned_checkpoint_stays_with_its_weights_and_is_not_counted():
    writer = new_writer()
    save(writer, 1, pinned=True)
    save(writer, 2, 3, 4)
    save(writer, 5, pinned=True)
    assert steps_in("run/checkpoints") == steps_in("run/weights") == [1, 3, 4, 5]


def test_saving_a_step_again_keeps_its_pin_and_its_name():
    writer = new_writer()
    save(writer, 1, pinned=True)
    save(writer, 1, 2, 3, 4)
    assert tiny.checkpoints("run")[0].name == "step-0000000001"
    assert steps_in("run/checkpoints") == [1, 3, 4]


def test_the_command_pins_and_unpins(run, refused):
    writer = new_writer()
    save(writer, 1, 2)
    assert "step-0000000002" in run("pin", "run")
    run("pin", "run/checkpoints/step-0000000001")
    save(writer, 3, 4, 5)
    assert "step-0000000002" in run("pin", "run", "--remove")
    save(writer, 6)
    assert steps_in("run/checkpoints") == steps_in("run/weights") == [1, 5, 6]
    assert "is not pinned" in refused("pin", "run/checkpoints/step-0000000005", "--remove")
    assert "has step-0000000001, step-0000000005" in refused("pin", "run/checkpoints/step-0000000002")


def test_a_damaged_checkpoint_is_not_pinned():
    save(new_writer(), 1)
    Path("run/checkpoints/step-0000000001/model.safetensors").write_text("junk")
    with pytest.raises(RunError, match=r"model\.safetensors is damaged"):
        pin_checkpoint("run")
    with pytest.raises(RunError, match="no pinned checkpoint"):
        unpin_checkpoint("run")


def test_a_pin_that_comes_just_before_the_deletion_holds(monkeypatch):
    def pin_and_rename(source, target):
        if source.name == "step-0000000001":
            pin_checkpoint(source)
        source.replace(target)

    monkeypatch.setattr(store, "rename", pin_and_rename)
    save(new_writer(), 1, 2, 3)
    assert steps_in("run/checkpoints") == steps_in("run/weights") == [1, 2, 3]


def test_a_pinned_checkpoint_survives_a_kill_while_it_is_replaced():
    tiny.trainer().fit(tiny.loader(), epochs=1)
    pinned = pin_checkpoint("run")
    pinned.rename(pinned.with_name(f".old-{pinned.name}.partial"))
    tiny.trainer(checkpoint_every=1).fit(tiny.loader(), epochs=2)
    assert tiny.record()["attempts"][-1]["from_step"] == 3
    assert steps_in("run/checkpoints") == [3, 5, 6]


def train_until_told():
    stop = tiny.At()
    stop.on_step = lambda trainer: trainer.stop("told") if Path("enough").exists() else None
    tiny.trainer(checkpoint_every=1, callbacks=[stop]).fit(tiny.loader(), epochs=100_000)


@pytest.mark.slow
def test_a_live_run_keeps_what_another_process_pins():
    process = processes.start(train_until_told)
    try:
        processes.wait_until(lambda: len(tiny.checkpoints("run")) >= 2)
        pinned = pin_checkpoint("run")
        processes.wait_until(lambda: steps_in("run/checkpoints")[-1] > int(pinned.name[5:]) + 4)
    finally:
        Path("enough").touch()
        assert processes.finish(process) == 0
    assert find_checkpoint(pinned).path == pinned


def keep_without_checkpoints(writer, *steps):
    for step in steps:
        writer.save_weights(["best"], step, weights_of(step), part="model")
        writer.save_weights_index(step, FIELDS)
    writer.wait()


def test_a_run_without_checkpoints_gives_its_best_weights_and_explains_the_rest():
    keep_without_checkpoints(new_writer(), 1, 2, 3)
    assert steps_in("run/weights") == [3]
    assert read_weights("best", Path("run")) == read_weights("run", None) == weights_of(3)
    assert describe_weights(Path("run")) == "best weights (epoch 1, by val/loss)"
    for label in ("last", "ema"):
        with pytest.raises(SettingError, match=f"no '{label}' weights.*switched off. It has kept 'best'"):
            read_weights(label, Path("run"))
    with pytest.raises(RunError, match="switched off"):
        find_checkpoint("run")


def test_the_weights_that_the_index_names_stay_until_it_is_replaced():
    writer = new_writer()
    keep_without_checkpoints(writer, 1)
    writer.save_weights(["best"], 1, weights_of(7), part="model")
    writer.wait()
    assert read_weights("best", Path("run")) == weights_of(1)
    writer.save_weights(["best"], 2, weights_of("nan"), part="model")
    writer.save_weights_index(2, FIELDS)
    with pytest.raises(NonFiniteError):
        writer.wait()
    assert read_weights("best", Path("run")) == weights_of(1)


def test_a_new_start_clears_the_index_and_its_weights():
    keep_without_checkpoints(new_writer(), 1)
    Path("run/weights/mine.safetensors").touch()
    store.CheckpointStore(Path("run")).clear_after(None)
    assert [path.name for path in Path("run/weights").iterdir()] == ["mine.safetensors"]


def test_the_newer_of_an_index_and_a_checkpoint_counts():
    writer = new_writer()
    save(writer, 1)
    keep_without_checkpoints(writer, 2)
    assert read_weights("best", Path("run")) == weights_of(2)
    with pytest.raises(SettingError, match="no 'last' weights"):
        read_weights("last", Path("run"))
    save(writer, 3)
    assert read_weights("best", Path("run")) == read_weights("last", Path("run")) == weights_of(3)


def test_load_reads_a_scripts_run_that_has_only_an_index():
    trainer = tiny.trainer()
    trainer.fit(tiny.loader(), tiny.loader(), epochs=1)
    manifest = find_checkpoint("run").manifest
    writer = AsyncCheckpointWriter(store.CheckpointStore(Path("run")), World(), manifest)
    shutil.rmtree("run/checkpoints")
    writer.save_weights_index(3, {key: manifest[key] for key in FIELDS})
    writer.wait()
    assert tiny.same(treadle.load("run", tiny.linear()), trainer.model)


def test_a_checkpoint_is_found_by_its_run_or_its_folder_and_other_paths_are_explained():
    save(new_writer(), 1, 2, 3)
    assert read_part(find_checkpoint("run"), "model") == weights_of(3)
    assert read_part(find_checkpoint("run/checkpoints/step-0000000002"), "model") == weights_of(2)
    Path("old.ckpt").touch()
    for path, message in [
        ("run/checkpoints/step-0000000001", "has step-0000000002, step-0000000003"),
        ("run/checkpoints/step-0000000002/model.safetensors", "Name its folder"),
        ("run/weights/step-0000000003.safetensors", "init_from="),
        ("run/weights", "neither a run nor a checkpoint"),
        ("old.ckpt", "is a pickle"),
        ("nowhere", "no such folder"),
    ]:
        with pytest.raises(RunError, match=message):
            find_checkpoint(path)


def parent_with_two_labels():
    writer = new_writer("parent")
    writer.save_weights(["early"], 1, weights_of(1), part="model")
    writer.save_weights(["early (extras)"], 1, {"variables": {"t": 2}}, part="extras")
    save(writer, 2)
    return find_checkpoint("parent")


def test_a_branch_keeps_the_adopted_weights_when_its_parent_is_deleted():
    writer = new_writer()
    assert writer.adopt_weights(parent_with_two_labels(), ["early", "unknown"]) == ["early"]
    shutil.rmtree("parent")
    save(writer, 2, 3, 4)
    stored = read_weights_and_extras("early", Path("run"))
    assert (stored.weights, stored.extras) == (weights_of(1), {"variables": {"t": 2}})


def test_absent_weights_are_left_out_and_damaged_ones_are_named():
    parent = parent_with_two_labels()
    copy = find_checkpoint(shutil.copytree(parent.path, "copy"))
    assert new_writer("a").adopt_weights(copy, ["early", "best"]) == []
    Path("parent/weights", parent.manifest["kept"]["early (extras)"]).unlink()
    assert new_writer("b").adopt_weights(parent, ["early", "best"]) == ["best"]
    Path("parent/weights/step-0000000002.safetensors").write_text("junk")
    with pytest.raises(RunError, match=r"parent/weights/step-0000000002\.safetensors is damaged"):
        new_writer("c").adopt_weights(parent, ["best"])
    assert not list(Path("c/weights").iterdir())
