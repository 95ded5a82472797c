"""Writes the stored runs of today's format, with what they give: `cd tests; python -m support.stored_runs [NAME...]`.

Once a format is released, its runs are never written anew.
"""

import io
import json
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

import treadle
from support import tiny
from support.paths import STORED
from support.photos import class_folders, command_in_child
from support.shapes import coco_shapes
from support.subjects import table, visits
from treadle._migration import FORMAT


class StoredJob(NamedTuple):
    write_data: Callable[[], object]
    """Fills the folder `data`."""
    arguments: str
    """The recipe and its settings."""
    inputs: str
    """What to predict."""
    paused_at: int | None
    """A step within the second epoch. Without one, the run is stored as it ends."""


JOBS = {
    "photos": StoredJob(
        lambda: class_folders("data", 5), "classify model=small image_size=16 epochs=3 batch_size=4", "data/red", 4
    ),
    "detect": StoredJob(
        lambda: coco_shapes(14, size=(64, 32), share=1),
        "detect model=small image_size=64 width=8 scale=1 epochs=16 batch_size=2 validate_every=16",
        "data/images",
        None,
    ),
    "folds": StoredJob(
        lambda: table(visits(24)), "timeseries width=8 members=1 epochs=2 batch_size=8 folds=2", "data", None
    ),
}
_COMMON_SETTINGS = ["optimizer=sgd", "lr=0.01", "precision=fp32", "device=cpu"]


def command(*arguments):
    """Return what the command prints."""
    with redirect_stdout(io.StringIO()) as out:
        try:
            command_in_child(*arguments)
        except SystemExit as exit:
            assert not exit.code, arguments
    return out.getvalue()


def results(job):
    """Return the scores and some answers of the run in `run`, and then the losses of its resume."""
    split = ["--split", "val"] if job.paused_at else []
    scores = json.loads(command("evaluate", "run", "--json", *split, "device=cpu", "precision=fp32"))
    answers = {}
    for sample, answer in list(treadle.load("run").predict(job.inputs))[:3]:
        answers[Path(sample).as_posix()] = answer.astype(float).ravel()[:8].tolist()
    command("resume", "run", "max_time=none")
    folders = sorted(Path("run").glob("fold-*")) or ["run"]
    return {
        "scores": {key: value for key, value in scores.items() if isinstance(value, (int, float))},
        "answers": answers,
        "losses": [loss for folder in folders for loss in tiny.logged(folder, "loss")],
    }


def write(name):
    job = JOBS[name]
    target = STORED / f"format-{FORMAT}" / name
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        job.write_data()
        recipe, *settings = job.arguments.split()
        pause = ["max_time=0.001s"] if job.paused_at else []  # it pauses after each step
        for _ in range(job.paused_at or 1):
            command("train", recipe, "data", *settings, *_COMMON_SETTINGS, *pause, "--out", "run")
        _remove_traces_of_this_machine()
        with suppress(FileNotFoundError):
            shutil.rmtree(target)
        shutil.copytree(".", target)
        (target / "expected.json").write_text(json.dumps(results(job), indent=1) + "\n")


def _remove_traces_of_this_machine():
    for name in ("report.html", "lock", "treadle-owner.txt"):
        for path in Path("run").rglob(name):
            path.unlink()
    for path in Path("run").rglob("run.json"):
        text = path.read_text().replace(json.dumps(str(Path("data").resolve())), '"data"')
        path.write_text(text.replace(json.dumps(socket.gethostname()), '"host"'))


if __name__ == "__main__":
    for name in sys.argv[1:] or JOBS:
        write(name)
