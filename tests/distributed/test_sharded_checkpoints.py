"""Sharded checkpoints, in real processes: what each rank writes and reads, kills at every stage, and resharding."""

import hashlib
import json
import os
import shutil
import signal
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import tiny
from support.processes import on_ranks, results_on
from support.sharded import Network, fit, loader, whole_weights

import treadle
from treadle._checkpoint import async_writer, frozen, hashing, shard_commit, store, stored_tensor
from treadle.errors import NonFiniteError, RunError, TreadleWarning

pytestmark = pytest.mark.slow


def rank():
    return int(os.environ["RANK"])


def manifest_of(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())


def assert_holds_only_what_is_listed(run):
    needed = {}
    for checkpoint in tiny.checkpoints(run):
        manifest = manifest_of(checkpoint)
        needed |= {checkpoint / name: sha256 for name, sha256 in manifest["files"].items()}
        needed |= {Path(run, "weights", name): sha256 for name, sha256 in manifest["weights"].items()}
        for hashes in manifest.get("frozen", {}).values():
            needed |= {Path(run, "frozen", f"{sha256}.safetensors"): sha256 for sha256 in hashes}
    files = [path for name in ("checkpoints", "weights", "frozen") for path in Path(run, name).rglob("*")]
    files = [path for path in files if path.is_file() and path.name != "manifest.json"]
    assert {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files} == needed


def _trained(folder="run", **options):
    trainer = fit(folder, **options)
    last = whole_weights(trainer.model)
    with trainer.averaged():
        ema = whole_weights(trainer.model)
    trainer.load("best")
    return {"last": last, "ema": ema, "best": whole_weights(trainer.model)}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run of three ranks, and its weights by label as those ranks held them."""
    folder = tmp_path_factory.mktemp("sharded") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder.parent)
        return folder, results_on(3, _trained, folder)[0]


def test_each_rank_writes_its_rows_and_the_manifest_lists_every_file(finished):
    folder, weights = finished
    assert len(tiny.checkpoints(folder)) == 2
    assert_holds_only_what_is_listed(folder)
    last = tiny.checkpoints(folder)[-1]
    assert manifest_of(last)["layout"] == "sharded"
    shards = [load_file(last / f"model-sharded-rank{number}.safetensors") for number in range(3)]
    assert [len(shard["blocks.0.linear.weight"]) for shard in shards] == [3, 3, 2]
    assert [len(shard["gain.weight"]) for shard in shards] == [1, 0, 0]
    assert "head.weight" not in shards[0]  # it is tied
    for name in shards[0]:
        assert torch.equal(torch.cat([shard[name] for shard in shards]), weights["last"][name])
    assert not shards[0].keys() & load_file(last / "model-sharded.safetensors").keys()


@pytest.mark.parametrize("label", ["last", "ema", "best"])
def test_one_plain_process_loads_and_exports_them(finished, label):
    folder, weights = finished
    assert tiny.same(treadle.load(folder, Network(), weights=label), weights[label])
    with torch.device("meta"):
        model = Network()
    model.positions = Network().positions  # no checkpoint has it
    assert tiny.same(treadle.load(folder, model, weights=label), weights[label])
    treadle.export_weights(folder, "out.safetensors", weights=label)
    assert tiny.same(load_file("out.safetensors"), weights[label])


def test_a_checkpoint_that_was_copied_out_loads_and_a_damaged_shard_is_refused(finished):
    folder, weights = finished
    shutil.copytree(tiny.checkpoints(folder)[-1], "copy")
    trainer = tiny.trainer(Network())
    trainer.load("copy")
    assert tiny.same(trainer.model, weights["last"])
    damage(Path("copy/model-sharded-rank1.safetensors"))
    for source in ("copy", "copy/model-sharded.safetensors"):
        with pytest.raises(RunError, match=r"rank1\.safetensors is damaged"):
            trainer.load(source)


def damage(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def _resumed_noting_files():
    opened = set()

    def noting(function):
        return lambda path, *args: (opened.add(path.name), function(path, *args))[1]

    hashing.require_hash = noting(hashing.require_hash)
    stored_tensor.opened = noting(stored_tensor.opened)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit("run").load("best")
    return {name.partition("-rank")[2] for name in opened} - {""}, [str(warning.message) for warning in caught]


def test_a_resume_opens_only_its_own_shards_and_falls_back_past_a_damaged_one(finished):
    shutil.copytree(finished[0], "run")
    damage(tiny.checkpoints("run")[-1] / "state-rank2.safetensors")
    opened, messages = zip(*results_on(3, _resumed_noting_files), strict=True)
    assert opened == tuple({f"{number}.safetensors"} for number in range(3))
    assert any("state-rank2.safetensors is damaged" in message for message in messages[0])
    assert tiny.result("run") == tiny.result(finished[0])


def _killed_in(module_name, function_name, victim, num_calls):
    module = {"commit": shard_commit, "store": store, "writer": async_writer}[module_name]
    function = getattr(module, function_name)
    calls = []

    def call_and_die(*args):
        outcome = function(*args)
        calls.append(args)
        if len(calls) == num_calls and rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        return outcome

    setattr(module, function_name, call_and_die)
    fit("run")


def test_a_kill_at_any_stage_of_a_save_changes_no_byte(finished):
    stages = [
        ("commit", "publish_shard", 2, 2),  # before there is any checkpoint
        ("commit", "publish_shard", 0, 7),
        ("store", "place_shard", 0, 4),  # some shards are in the hidden folder
        ("writer", "place_shard", 0, 2),  # some shards of the best weights are in weights/
        ("commit", "_on_every_rank", 1, 3),  # rank 0 commits without it
        ("store", "_rename_for_removal", 0, 2),  # while the oldest is deleted
    ]
    for stage in stages:
        victim = stage[2]
        assert on_ranks(3, _killed_in, *stage)[0] == [-9 if number == victim else 1 for number in range(3)], stage
    results_on(3, _trained)
    assert tiny.record()["attempts"][-1]["from_step"] >= 3
    assert tiny.result("run") == tiny.result(finished[0])
    assert_holds_only_what_is_listed("run")


def _failing_on_rank_1(problem):
    def spoil(trainer):
        if problem == "nan":
            trainer.model.blocks[0].linear.bias.detach().to_local()[0] = torch.inf
        else:
            shard_commit.publish_shard = lambda run, write: publish(run / "gone", write)

    publish = shard_commit.publish_shard
    fit("run", steps=1, validate=False, monitor=False, callbacks=[tiny.At(1, spoil, "on_end", rank=1)])


@pytest.mark.parametrize(("problem", "kind"), [("nan", NonFiniteError), ("disk", RunError)])
def test_a_shard_that_cannot_be_saved_stops_the_job_and_evicts_nothing(problem, kind):
    codes, errors = on_ranks(2, _failing_on_rank_1, problem)
    assert codes == [1, 1]
    assert any(isinstance(error, kind) for error in errors)
    assert [checkpoint.name for checkpoint in tiny.checkpoints("run")] == ["step-0000000000"]
    assert_holds_only_what_is_listed("run")


def _state_after_branching(parent, folder, parallel):
    with warnings.catch_warnings(action="ignore", category=TreadleWarning):
        trainer = fit(folder, from_checkpoint=parent, parallel=parallel)
    moments = {name: trainer.optimizer.state[param]["exp_avg"] for name, param in trainer.model.named_parameters()}
    state = {"moments": whole_weights(moments), "last": whole_weights(trainer.model)}
    trainer.load("best")
    return state | {"best": whole_weights(trainer.model)}


def test_a_branch_on_other_ranks_starts_from_the_same_bits(finished):
    folder, weights = finished
    alone = _state_after_branching(folder, "alone", "fsdp")
    states = [
        alone,
        results_on(2, _state_after_branching, folder, "two", "fsdp")[1],
        results_on(2, _state_after_branching, "two", "replicated", "ddp")[1],
        results_on(4, _state_after_branching, "alone", "four", "fsdp")[3],
    ]
    for state in states:
        assert tiny.same(state["moments"], alone["moments"])
        assert tiny.same(state["last"], weights["last"])
        assert tiny.same(state["best"], weights["best"])
    assert_holds_only_what_is_listed("two")


class Anchor(treadle.callbacks.Callback):
    """Keeps sharded tensors in its state, and pulls the weights towards them."""

    def __init__(self):
        self._anchor = None

    def on_step(self, trainer):
        weight = trainer.model.blocks[1].linear.weight.detach()
        if self._anchor is None:
            self._anchor = weight.clone()
            trainer.keep_weights("first")
            trainer.keep_weights("same")
        weight.lerp_(self._anchor, 0.5)

    def state_dict(self):
        return {"anchor": self._anchor}

    def load_state_dict(self, state):
        self._anchor = state["anchor"]


def _with_frozen_layers_and_a_callback():
    vars(frozen).update(OWN_FILE_BYTES=200, MIN_BYTES=1, MIN_SHARE=0)
    for folder, steps in [("whole", 6), ("run", 3), ("run", 6)]:
        trainer = fit(folder, steps=steps, frozen="blocks.0", callbacks=[Anchor()])
    before = whole_weights(trainer.model)
    trainer.dry_run(loader(), loader(5))
    assert tiny.same(whole_weights(trainer.model), before)
    return before


def test_frozen_shards_a_callbacks_shards_and_a_dry_run():
    weights = results_on(3, _with_frozen_layers_and_a_callback)[0]
    assert tiny.same(treadle.load("run", Network(), weights="last"), weights)
    assert tiny.same(treadle.load("whole", Network(), weights="last"), weights)
    assert_holds_only_what_is_listed("run")
    last = tiny.checkpoints("run")[-1]
    assert "blocks.0.linear.weight" not in load_file(last / "model-sharded-rank0.safetensors")
    assert manifest_of(last)["kept"]["first"] == manifest_of(last)["kept"]["same"]
    assert Path("run/treadle-files.txt").read_text().count("wrote frozen/") == 2 * 3


def _without_checkpoints():
    return _trained(checkpoint_every=None)["best"]


def test_a_run_without_checkpoints_keeps_its_best_shards():
    best = results_on(2, _without_checkpoints)[1]
    assert tiny.same(treadle.load("run", Network()), best)
    assert len(list(Path("run/weights").glob("*.safetensors"))) == 3
