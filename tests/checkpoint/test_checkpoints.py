"""Checkpoints: the file format, damaged files, background writing, and loading weights."""

import errno
import json
import math
import os
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import tiny
from support.tiny import At, Crashed, noisy_run, result
from torch import nn

from treadle import _codec
from treadle._checkpoint import store, tensorfile
from treadle._checkpoint.async_writer import AsyncCheckpointWriter
from treadle._checkpoint.manifest import encode_manifest
from treadle._checkpoint.widths import load_pruned_weights
from treadle._distributed.world import World
from treadle.errors import NonFiniteError, RunError, SettingError, TreadleWarning


def through_a_file(state):
    checkpoint_writer = AsyncCheckpointWriter(store.CheckpointStore(Path("run")), World(), {})
    checkpoint_writer.save_checkpoint(0, {"model": {}, "state": state}, {}, lambda: None)
    checkpoint_writer.wait()
    return tensorfile.read(tiny.checkpoints("run")[0] / "state.safetensors")


KEYS = st.one_of(st.integers(), st.text(), st.booleans(), st.none(), st.tuples(st.integers(), st.text()))
STATES = st.recursive(
    st.one_of(KEYS, st.floats(), st.binary()),
    lambda inner: st.one_of(st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(KEYS, inner)),
    max_leaves=12,
)


@pytest.mark.slow
@given(STATES)
def test_plain_state_survives_strict_json(state):
    tree, tensors = _codec.encode(state)
    assert repr(_codec.decode(json.loads(json.dumps(tree, allow_nan=False)), tensors)) == repr(state)


def test_every_supported_type_comes_back_as_itself():
    state = [Counter({3: 1}), OrderedDict(a=1), defaultdict(list, a=[1]), deque([1], 3), {1, 2}, Path("a"), -math.inf]
    state += [
        np.float32(1.5),
        np.int8(-3),
        np.bool_(True),
        np.str_("é"),
        np.arange(6.0).reshape(2, 3).T,
        np.empty((0, 2)),
    ]
    state += [torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.tensor([1 + 2j], dtype=torch.complex128)]
    assert repr(through_a_file(state)) == repr(state)
    generators = random.Random(1), np.random.default_rng(1)
    assert [generator.random() for generator in through_a_file(generators)] == [
        generator.random() for generator in generators
    ]


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.bfloat16, torch.float16, torch.bool, torch.int8, torch.complex64]
)
def test_strided_tied_scalar_and_empty_tensors_survive(dtype):
    base = torch.arange(6).reshape(2, 3).to(dtype)
    state = {"byte": torch.ones(1, dtype=torch.uint8), "a": base, "tied": base, "t": base.T, "row": base[:, 1]}
    state |= {"scalar": base[0, 1], "empty": base[:0], "a/b": base[1], "__metadata__": base[0]}
    loaded = through_a_file(state)
    assert tiny.same(loaded, state)
    assert [value.dtype for value in loaded.values()] == [value.dtype for value in state.values()]


def test_weights_are_ordinary_safetensors_files_with_the_usual_permissions():
    run, _ = noisy_run("run")
    path = tiny.checkpoints("run")[-1] / "model.safetensors"
    assert tiny.same(load_file(path), run.model)
    Path("other").touch()
    assert path.stat().st_mode == Path("other").stat().st_mode


def test_the_writer_saves_the_step_that_it_was_given():
    live = torch.zeros(3)
    go = threading.Event()
    checkpoint_writer = AsyncCheckpointWriter(store.CheckpointStore(Path("run")), World(), {})
    checkpoint_writer.save_checkpoint(0, {"model": {"w": live}}, {}, go.wait)
    live += 1
    assert checkpoint_writer.is_writing
    go.set()
    checkpoint_writer.wait()
    assert load_file("run/checkpoints/step-0000000000/model.safetensors")["w"].tolist() == [0, 0, 0]


def flip_a_bit(path, position=0.5):
    data = bytearray(path.read_bytes())
    data[int(position * (len(data) - 1))] ^= 1
    path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, lambda path: os.truncate(path, 100), Path.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, name):
    noisy_run("whole")
    with pytest.raises(Crashed):
        noisy_run("run", at=At(9))
    damage(tiny.checkpoints("run")[-1] / name)
    with pytest.warns(TreadleWarning, match=f"step-0000000008/{name}"):
        noisy_run("run")
    assert tiny.record()["attempts"][-1]["from_step"] == 7
    assert result("run") == result("whole")


def test_no_flipped_bit_of_a_manifest_goes_unseen():
    tiny.trainer().fit(tiny.loader(), epochs=1)
    folder = tiny.checkpoints("run")[-1]
    sound = (folder / "manifest.json").read_bytes()
    for position in range(len(sound)):
        (folder / "manifest.json").write_bytes(
            sound[:position] + bytes([sound[position] ^ 1 << position % 8]) + sound[position + 1 :]
        )
        with pytest.raises(RunError, match="damaged"):
            store.Checkpoint.verified(folder)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_restarted_in_silence():
    noisy_run("run")
    for folder in tiny.checkpoints("run"):
        flip_a_bit(folder / "model.safetensors")
    with pytest.warns(TreadleWarning), pytest.raises(RunError, match="Every checkpoint"):
        noisy_run("run")


@pytest.mark.parametrize(
    ("edit", "message"), [({"format": 3}, "has format 3.*Upgrade"), ({"kept": {"best": "../../x"}}, "damaged")]
)
def test_a_manifest_of_a_later_format_or_that_leads_outside_is_refused(edit, message):
    tiny.trainer().fit(tiny.loader(), epochs=1)
    folder = tiny.checkpoints("run")[-1]
    (folder / "manifest.json").write_bytes(encode_manifest(store.Checkpoint.verified(folder).manifest | edit))
    with pytest.raises(RunError, match=message):
        tiny.trainer().load(folder)


def test_a_read_only_disk_names_the_path_and_leaves_the_earlier_checkpoint(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    def make_read_only(run):
        run._session.checkpoint_writer.wait()
        patch.setattr(os, "mkdir", refuse)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="step-0000000002: Read-only file system"):
        noisy_run("run", at=At(2, make_read_only))
    assert [path.name for path in sorted(Path("run/checkpoints").iterdir())] == ["step-0000000000", "step-0000000001"]
    assert len(noisy_run("run")[1]) == 3


def test_two_checkpoints_stay_with_only_the_weights_that_they_name():
    tiny.scripted([1, 2, 3, 4], monitor="val/score", checkpoint_every=1).fit(tiny.loader(4), tiny.loader(), epochs=4)
    assert [path.name for path in tiny.checkpoints("run")] == ["step-0000000003", "step-0000000004"]
    assert sorted(path.stem for path in Path("run/weights").iterdir()) == ["step-0000000003", "step-0000000004"]


def test_statistics_that_are_not_finite_never_evict_a_good_checkpoint():
    with pytest.raises(NonFiniteError, match=r"step 3 .*1\.running_var"):
        noisy_run("run", at=At(3, lambda run: run.model[1].running_var.fill_(math.inf)))
    assert [path.name[-1] for path in tiny.checkpoints("run")] == ["1", "2"]


@pytest.mark.slow
@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_compiled_model_and_a_plain_one_share_weights(compiled_first):
    def make(is_compiled):
        model = tiny.network()
        if is_compiled:
            model[0] = torch.compile(model[0], backend="eager")
        return tiny.trainer(torch.compile(model, backend="eager") if is_compiled else model)

    first, second = make(compiled_first), make(not compiled_first)
    first.fit(tiny.loader(), epochs=1)
    tiny.network().load_state_dict(load_file(tiny.checkpoints("run")[-1] / "model.safetensors"), strict=True)
    second.load("last")
    assert torch.equal(first.predict(tiny.loader()), second.predict(tiny.loader()))
    assert len(second.fit(tiny.loader(), epochs=2)) == 2


def test_load_takes_a_run_a_checkpoint_and_a_wrapped_file():
    first = tiny.trainer()
    first.fit(tiny.loader(), epochs=1)
    save_file({f"module.{name}": value for name, value in first.model.state_dict().items()}, "ddp.safetensors")
    for source in ("run", tiny.checkpoints("run")[-1], "ddp.safetensors"):
        other = tiny.trainer(run_dir=None)
        other.load(source)
        assert tiny.same(other.model, first.model)


def test_weights_that_do_not_fit_are_refused():
    tiny.trainer(tiny.network()).fit(tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match="No weights in last fit"):
        tiny.trainer().load("last", strict=False)
    wider = tiny.network()
    wider[4] = nn.Linear(8, 5)
    with pytest.raises(SettingError, match=r"4\.weight is \(3, 8\) there and \(5, 8\) here"):
        tiny.trainer(wider).load("last")
    tiny.trainer(wider).load("last", strict=False)
    assert torch.equal(wider[0].weight, load_file(tiny.checkpoints("run")[-1] / "model.safetensors")["0.weight"])


def normed(width, classes):
    return nn.Sequential(nn.Conv2d(3, width, 1), nn.InstanceNorm2d(width), nn.Conv2d(width, classes, 1))


@pytest.mark.filterwarnings("error")
def test_a_norm_without_weights_is_narrowed_with_its_convolution():
    narrow = normed(8, 3)
    model = normed(16, 3)
    images = torch.rand(1, 3, 2, 2)
    load_pruned_weights(model, narrow.state_dict(), "run")
    assert repr(model) == repr(narrow)
    assert torch.equal(model(images), narrow(images))


def test_only_inner_dimensions_are_narrowed():
    weights = normed(8, 3).state_dict()
    inner = [("0.weight", 0), ("0.bias", 0), ("2.weight", 1)]
    load_pruned_weights(normed(16, 3), weights, "run", inner)
    with pytest.raises(SettingError, match=r"2\.weight is \(3, 8, 1, 1\) there and \(5, 16, 1, 1\) here"):
        load_pruned_weights(normed(16, 5), weights, "run", inner)


def test_bad_sources_of_weights_are_named():
    run = tiny.trainer()
    run.fit(tiny.loader(), epochs=1)
    torch.save({}, "old.pt")
    Path("junk.safetensors").write_text("junk")
    flip_a_bit(next(Path("run/weights").iterdir()), 1)
    for source, message in [
        ("old.pt", "is a pickle"),
        ("junk.safetensors", "Cannot read junk"),
        ("a/b.safetensors", "no such file"),
        ("bset", "Did you mean 'best'"),
        ("ema", "kept no EMA"),
        ("best", "is damaged"),
    ]:
        with pytest.raises((RunError, SettingError), match=message):
            run.load(source)
