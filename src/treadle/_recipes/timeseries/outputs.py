"""The files that `treadle predict` writes for `timeseries`."""

from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle._recipes.destinations import file_in
from treadle._recipes.job import MakeLoader
from treadle._recipes.timeseries.job import Timeseries
from treadle._run.files import write_file
from treadle._run.text import csv_lines


def predict(job: Timeseries, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    table, classes = file_in(out, "predictions.csv", {".csv": b"predicted_for,"}), job.facts["classes"]
    columns = ["predicted", *(f"p_{name}" for name in classes)] if classes else job.facts["label"]
    subjects, forward = job.unlabelled(inputs)
    answers, count = trainer.predict(loader(subjects), forward), len(subjects)
    if trainer.is_main:
        rows = [
            [name, *([classes[int(own.argmax())]] if classes else []), *(float(f"{n:.7g}") for n in own.tolist())]
            for name, own in zip(subjects.observations.subjects, answers, strict=True)
        ]
        write_file(table, csv_lines([["predicted_for", *columns], *rows]))
        job.say(f"{count:,} prediction(s) in {table}")
