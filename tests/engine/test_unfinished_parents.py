"""A run's folder stands for its end. A branch from any other place must name the checkpoint."""

import re

import pytest
from support import tiny
from support.photos import QUICK, class_folders

from treadle.errors import SettingError


def branch(source, folder="branch"):
    trainer = tiny.trainer(run_dir=folder)
    trainer.fit(tiny.loader(batch_size=6), steps=9, from_checkpoint=source)
    return trainer.model


def pause(steps=6):
    tiny.trainer(run_dir="parent").fit(tiny.loader(), steps=steps, max_time="0.001s")


def crash():
    with pytest.raises(tiny.Crashed):
        tiny.trainer(run_dir="parent", checkpoint_every=1, callbacks=[tiny.At(3)]).fit(tiny.loader(), steps=6)


def pause_when_extended():
    tiny.trainer(run_dir="parent").fit(tiny.loader(), steps=3)
    pause()


@pytest.mark.parametrize(
    ("leave_unfinished", "cause"), [(pause, "is paused"), (crash, "has failed"), (pause_when_extended, "is paused")]
)
def test_an_unfinished_parent_is_refused_until_it_has_ended(leave_unfinished, cause):
    leave_unfinished()
    with pytest.raises(SettingError, match=cause):
        branch("parent")
    for folder in ("parent", "unbroken"):
        tiny.trainer(run_dir=folder).fit(tiny.loader(), steps=6)
    assert tiny.same(branch("parent"), branch("unbroken", "expected"))


def test_the_checkpoint_that_the_refusal_names_can_be_branched_from():
    pause()
    with pytest.raises(SettingError) as refusal:
        branch("parent")
    branch(re.findall(r"from_checkpoint=(\S+)", str(refusal.value))[-1])
    assert tiny.record("branch")["parent"]["step"] == 1


def test_a_parent_whose_last_checkpoint_is_damaged_is_refused():
    tiny.trainer(run_dir="parent", checkpoint_every=1).fit(tiny.loader(), steps=6)
    (tiny.checkpoints("parent")[-1] / "model.safetensors").write_bytes(b"damaged")
    with pytest.warns(match="step-0000000006"), pytest.raises(SettingError, match="no intact checkpoint of its end"):
        branch("parent")


def test_a_branch_resumes_after_its_parent_was_extended_and_paused():
    tiny.trainer(run_dir="parent").fit(tiny.loader(), steps=3)
    expected = branch("parent")
    pause()
    assert tiny.same(branch("parent"), expected)


@pytest.mark.slow
def test_the_command_refuses_a_paused_parent_before_it_reads_the_data(run, refused):
    class_folders("data")
    run("train", "classify", "data", *QUICK, "max_time=0.001s", "--out", "parent")
    assert "is paused" in refused("train", "classify", "missing", "from_checkpoint=parent", "--out", "branch")
    run("train", "classify", f"from_checkpoint={tiny.checkpoints('parent')[-1]}", "--out", "branch")
    assert tiny.record("branch")["status"] == "finished"
