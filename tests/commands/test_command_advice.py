"""What the command says when a run cannot do what it is asked."""

import json
import math
from pathlib import Path

import pytest
from support import tiny
from support.photos import QUICK, class_folders

from treadle._commands.best_weights import describe_weights
from treadle.errors import TreadleWarning

TRAIN = "train", "classify", "data", *QUICK, "steps_per_epoch=1", "--out", "run"


@pytest.mark.slow
def test_resume_refuses_an_ended_run_without_checkpoints_and_warns_of_any_other(run, refused):
    class_folders("data")
    run(*TRAIN, "checkpoint_every=none")
    record = tiny.record()
    assert "no checkpoint to go on from (checkpoint_every=none), and it has ended" in refused("resume", "run")
    assert tiny.record() == record
    Path("run/run.json").write_text(json.dumps(record | {"status": "interrupted"}))
    with pytest.warns(TreadleWarning, match="trained again from its start"):
        run("resume", "run")


@pytest.mark.slow
def test_a_run_that_is_misnamed_or_has_nothing_left_gets_advice_that_works(run, refused):
    class_folders("data")
    run(*TRAIN)
    dry_run = "train", "classify", "from_checkpoint=run", "--dry-run"
    assert "has no step to try" in refused(*dry_run)
    assert "The dry run passed" in run(*dry_run, "epochs=3")
    for source in ("run/checkpoints/step-2", "run/step-2", "run/checkpoints/step-0000000009"):
        assert "step-0000000002." in refused("train", "classify", f"from_checkpoint={source}")
    assert "Name a recipe first" in refused("train", "data")
    advice = refused("summary", "run").rpartition("give: ")[2]
    assert "Conv2d" in run("summary", *advice.split(), "--depth", "9")


def test_the_last_weights_are_described_with_the_reason_that_none_is_best():
    class NotANumber:
        higher_is_better = True

        def reset(self):
            pass

        def update(self, outputs, targets):
            pass

        def compute(self):
            return math.nan

    trainer = tiny.trainer(run_dir="run", metrics={"score": NotANumber()}, monitor="val/score")
    steps = trainer.fit_steps(tiny.loader(), tiny.loader(), steps=2)
    next(steps)
    steps.close()
    assert describe_weights(Path("run")) == "last weights (step 1; no finite val/score yet)"
    trainer.fit(tiny.loader(), tiny.loader(), steps=2)
    assert describe_weights(Path("run")) == "last weights (step 2; val/score was never finite)"
